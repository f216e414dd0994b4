"""What editors and type checkers see of a cached function. At run time it is an ordinary function."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, Self, TypeVar, overload

from cachelayer.core.stats import Stats
from cachelayer.strategies.cached import Explanation
from cachelayer.strategies.lru_interface import CacheInfo
from cachelayer.strategies.refresh import Schedule

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")
R_co = TypeVar("R_co", covariant=True)


class CachedCallable(Protocol[P, R_co]):
    """What `cached` and `cached_batch` both add to a function."""

    __name__: str
    __qualname__: str

    @property
    def __wrapped__(self) -> Callable[..., R_co]:
        """The function without the cache."""
        ...

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    @overload
    def invalidate(
        self: "CachedCallable[P, Awaitable[object]]", *args: Any, **kwargs: Any
    ) -> Awaitable[bool]: ...
    @overload
    def invalidate(self, *args: Any, **kwargs: Any) -> bool: ...
    def invalidate(self, *args: Any, **kwargs: Any) -> Any:
        """Invalidate one call in every process. Await it if the function is async.

        Args:
            *args: The call's arguments, without the ignored ones. For a batch, give one id or several.
            **kwargs: Its keywords. Add `wait=True` to return only when no process can serve the old value,
                unless the function has a parameter of that name.

        Returns:
            True if the server took the invalidation, and False during an outage.

        Raises:
            BackendUnavailable: `wait` is true, and the server can't be reached.
        """

    @overload
    def invalidate_all(  # type: ignore[overload-overlap]
        self: "CachedCallable[P, Awaitable[object]]", *, wait: bool = False
    ) -> Awaitable[bool]: ...
    @overload
    def invalidate_all(self, *, wait: bool = False) -> bool: ...
    def invalidate_all(self, *, wait: bool = False) -> Any:
        """Invalidate every call in every process. Await it if the function is async.

        Args:
            wait: Return only when no process can serve the old values any more.

        Returns:
            True if the server took the invalidation, and False during an outage.

        Raises:
            BackendUnavailable: `wait` is true, and the server can't be reached.
        """

    def stats(self) -> Stats:
        """Return what this process has done with the function."""
        ...

    def cache_clear(self) -> None:
        """Invalidate every call in every process, for code written for `lru_cache`. It is never awaited."""

    def cache_info(self) -> CacheInfo:
        """Return this process's hits and misses since `cache_clear`, as `lru_cache` does."""
        ...

    def cache_parameters(self) -> dict[str, Any]:
        """Return `maxsize` and `typed`, as `lru_cache` does."""
        ...


class Cached(CachedCallable[P, R_co], ABC, Generic[P, R_co]):
    """The type of a function under `@cache.cached`. It is for annotations, not for `isinstance`.

    Beside the methods here, it has `invalidate`, `invalidate_all`, `stats` and the methods of `lru_cache`.
    """

    @abstractmethod
    def refresh(self, *args: P.args, **kwargs: P.kwargs) -> R_co:
        """Run the function now, store the result and return it. Await it if the function is async.

        Other callers get the old value until it is replaced. If the function raises, the old value stays.
        """

    @abstractmethod
    def keep_warm(self, *args: P.args, **kwargs: P.kwargs) -> Schedule:
        """Keep one call loaded: load it now, whenever it is due, and after an invalidation.

        Returns:
            A schedule. Its `stop()` ends the loads, and so does `cache.close()`.

        Raises:
            ConfigError: The function has no `refresh_ahead`.
        """

    @abstractmethod
    def explain(self, *args: Any, **kwargs: Any) -> Explanation:
        """Tell how one call is cached, without asking the server. It takes what `invalidate` takes."""

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: Callable[Concatenate[S, Q], R], instance: S, owner: type | None = None, /
    ) -> "Cached[Q, R]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None, /) -> Self: ...
    @abstractmethod
    def __get__(self, instance: Any, owner: Any = None, /) -> Any: ...


class CachedBatch(CachedCallable[P, R_co], ABC, Generic[P, R_co]):
    """The type of a function under `@cache.cached_batch`. It is for annotations, not for `isinstance`.

    It has `invalidate`, `invalidate_all`, `stats` and the methods of `lru_cache`.
    """

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: Callable[Concatenate[S, Q], R], instance: S, owner: type | None = None, /
    ) -> "CachedBatch[Q, R]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None, /) -> Self: ...
    @abstractmethod
    def __get__(self, instance: Any, owner: Any = None, /) -> Any: ...


class _CachedClassMethod(CachedCallable[Q, R_co], Protocol[Q, R_co]):
    """`classmethod` binds the class to a call, but not to `refresh` and the rest."""

    def refresh(self, cls: type, /, *args: Q.args, **kwargs: Q.kwargs) -> R_co: ...
    def keep_warm(self, cls: type, /, *args: Q.args, **kwargs: Q.kwargs) -> Schedule: ...
    def explain(self, cls: type, /, *args: Any, **kwargs: Any) -> Explanation: ...


class _Unbound(Protocol[R_co]):
    """What `@classmethod` is given. Type checkers look through `@classmethod`, so this does the binding."""

    def __get__(self, instance: object, owner: type | None = None, /) -> R_co: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __getattr__(self, name: str) -> Any: ...


class _TakesCls(Protocol[Q, R_co]):
    def __call__(self, cls: Any, *args: Q.args, **kwargs: Q.kwargs) -> R_co: ...


class Decorator(Protocol):
    @overload
    def __call__(self, function: _TakesCls[Q, R], /) -> _Unbound[_CachedClassMethod[Q, R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Cached[P, R]: ...


class BatchDecorator(Protocol):
    @overload
    def __call__(self, function: _TakesCls[Q, R], /) -> _Unbound[CachedBatch[Q, R]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> CachedBatch[P, R]: ...
