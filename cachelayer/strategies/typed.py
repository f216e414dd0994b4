"""What type checkers see of a cached function."""

from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from cachelayer.core.stats import Stats
from cachelayer.strategies.cached import Explanation
from cachelayer.strategies.lru_interface import CacheInfo
from cachelayer.strategies.refresh import Schedule

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")
R_co = TypeVar("R_co", covariant=True)


class CachedBatch(Protocol[P, R_co]):
    __name__: str
    __wrapped__: Callable[..., Any]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def stats(self) -> Stats: ...
    def cache_clear(self) -> None: ...
    def cache_info(self) -> CacheInfo: ...
    def cache_parameters(self) -> dict[str, Any]: ...

    @overload
    def invalidate(
        self: "CachedBatch[P, Awaitable[object]]", *args: Any, **kwargs: Any
    ) -> Awaitable[bool]: ...
    @overload
    def invalidate(self, *args: Any, **kwargs: Any) -> bool: ...

    @overload
    def invalidate_all(  # type: ignore[overload-overlap]
        self: "CachedBatch[P, Awaitable[object]]", *, wait: bool = False
    ) -> Awaitable[bool]: ...
    @overload
    def invalidate_all(self, *, wait: bool = False) -> bool: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "CachedBatch[Concatenate[S, Q], R]", instance: S, owner: type | None = None, /
    ) -> "CachedBatch[Q, R]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None, /) -> Self: ...


class Cached(CachedBatch[P, R_co], Protocol[P, R_co]):
    def refresh(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def keep_warm(self, *args: P.args, **kwargs: P.kwargs) -> Schedule: ...
    def explain(self, *args: Any, **kwargs: Any) -> Explanation: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "Cached[Concatenate[S, Q], R]", instance: S, owner: type | None = None, /
    ) -> "Cached[Q, R]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None, /) -> Self: ...


class _ClassMethod(Protocol[Q, R_co]):
    def __get__(self, instance: object, owner: type | None = None, /) -> Cached[Q, R_co]: ...
    def __call__(self, *args: Any, **kwargs: Any) -> R_co: ...
    def __getattr__(self, name: str) -> Any: ...


class _TakesCls(Protocol[Q, R_co]):
    def __call__(self, cls: Any, *args: Q.args, **kwargs: Q.kwargs) -> R_co: ...


class Decorator(Protocol):
    @overload
    def __call__(self, function: _TakesCls[Q, R], /) -> _ClassMethod[Q, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Cached[P, R]: ...


class BatchDecorator(Protocol):
    @overload
    def __call__(self, function: _TakesCls[Q, R], /) -> _ClassMethod[Q, R]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> CachedBatch[P, R]: ...
