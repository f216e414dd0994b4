"""What type checkers see of a cached function."""

from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypeVar, overload

from cachelayer.core.stats import Stats
from cachelayer.strategies.cached import Explanation

P = ParamSpec("P")
Q = ParamSpec("Q")
R = TypeVar("R")
S = TypeVar("S")
R_co = TypeVar("R_co", covariant=True)
Done_co = TypeVar("Done_co", covariant=True)


class Cached(Protocol[P, R_co, Done_co]):
    """`Done_co` is what an invalidation returns: a bool, or for an async function an awaitable of one."""

    __name__: str
    __wrapped__: Callable[..., Any]

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def refresh(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def invalidate(self, *args: Any, **kwargs: Any) -> Done_co: ...
    def invalidate_all(self, *, wait: bool = False) -> Done_co: ...
    def explain(self, *args: Any, **kwargs: Any) -> Explanation: ...
    def stats(self) -> Stats: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "Cached[Concatenate[S, Q], R_co, Done_co]", instance: S, owner: type | None = None, /
    ) -> "Cached[Q, R_co, Done_co]": ...
    @overload
    def __get__(self, instance: object, owner: type | None = None, /) -> Self: ...


class Decorator(Protocol):
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, function: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Cached[P, Coroutine[Any, Any, R], Coroutine[Any, Any, bool]]: ...
    @overload
    def __call__(self, function: Callable[P, R], /) -> Cached[P, R, bool]: ...
