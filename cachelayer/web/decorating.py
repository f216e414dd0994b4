"""What `cached_view` and `rate_limit` do with a function or a class, in any framework."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, Protocol, TypeVar, overload
from weakref import WeakSet

from cachelayer.core.engine import Engine
from cachelayer.core.stats import Stats
from cachelayer.errors import ConfigError
from cachelayer.runtime.runtimes import Runtime
from cachelayer.serialization.classes import module_name
from cachelayer.strategies.options import is_async
from cachelayer.web.http.adapter import ViewAdapter

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
C = TypeVar("C", bound=type)
F = TypeVar("F", bound=Callable[..., Any])


class Interceptor(Protocol):
    """Stands between the framework and one view."""

    engine: Engine

    async def serve(
        self,
        runtime: Runtime,
        adapter: ViewAdapter,
        view: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
    ) -> Any: ...

    def extras(self, is_async: bool) -> dict[str, Any]:
        """What the decorated view gains."""


class DecoratorSpec(NamedTuple):
    make: Callable[[Callable[..., Any], str, bool], Interceptor]
    """From the view, its name, and whether it is called without its `self`."""
    handlers: tuple[tuple[str, ...], ...]
    """Of a class, the methods of the first group that it has."""
    is_cache: bool


Wrap = Callable[[Interceptor, Callable[..., Any]], Callable[..., Any]]
passing_results_on: WeakSet[object] = WeakSet()
"""The wrappers that return what their view returns."""


class CachedView(Protocol[P, R_co]):
    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...
    def __get__(self, instance: object, owner: type, /) -> "CachedView[..., R_co]": ...
    def stats(self) -> Stats: ...
    def invalidate_all(self, *, wait: bool = False) -> Any: ...


class ViewDecorator(Protocol):
    @overload
    def __call__(self, view: C, /) -> C: ...  # type: ignore[overload-overlap]
    @overload
    def __call__(self, view: Callable[P, R], /) -> CachedView[P, R]: ...


def decorate(spec: DecoratorSpec, wrap: Wrap, target: Any, name: str | None = None) -> Any:
    if isinstance(target, type):
        for names in spec.handlers:
            if found := [handler for handler in names if hasattr(target, handler)]:
                for handler in found:
                    wrapper = decorate(spec, wrap, getattr(target, handler), f"{name_of(target)}.{handler}")
                    setattr(target, handler, wrapper)
                return target
        raise ConfigError(f"{target.__name__} has no get method")
    if not callable(target) or isinstance(target, classmethod | staticmethod):
        raise ConfigError(f"this decorator goes directly on a view, not on a {type(target).__name__}")
    if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
        raise ConfigError(f"{name_of(target)} is a generator: have it return a streaming response")
    view = spec.make(target, name or name_of(getattr(target, "view_class", target)), False)
    wrapper = wrap(view, target)
    own = dict(vars(wrapper))
    functools.update_wrapper(wrapper, target)
    vars(wrapper).update(own, **view.extras(is_async(target)))
    if not spec.is_cache:
        passing_results_on.add(wrapper)
    return wrapper


def name_of(target: Any) -> str:
    named = target if hasattr(target, "__qualname__") else getattr(target, "func", type(target))
    return f"{module_name(named.__module__)}.{named.__qualname__}"
