"""What `cached_view` does with a function or a class, in any framework."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, overload

from cachelayer.core.classes import module_name
from cachelayer.core.stats import Stats
from cachelayer.errors import ConfigError
from cachelayer.strategies.options import is_async
from cachelayer.web.options import Setup
from cachelayer.web.view import View

P = ParamSpec("P")
R = TypeVar("R")
R_co = TypeVar("R_co", covariant=True)
C = TypeVar("C", bound=type)
Wrap = Callable[[View, Callable[..., Any]], Callable[..., Any]]

_HANDLERS = (("get",), ("list", "retrieve"), ("dispatch_request",))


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


def decorate(setup: Setup, wrap: Wrap, target: Any, name: str | None = None) -> Any:
    if isinstance(target, type):
        for names in _HANDLERS:
            if found := [handler for handler in names if hasattr(target, handler)]:
                for handler in found:
                    cached = decorate(setup, wrap, getattr(target, handler), f"{name_of(target)}.{handler}")
                    setattr(target, handler, cached)
                return target
        raise ConfigError(f"{target.__name__} has no get method to cache")
    if not callable(target) or isinstance(target, classmethod | staticmethod):
        raise ConfigError(f"@cached_view goes directly on a view, not on a {type(target).__name__}")
    if inspect.isgeneratorfunction(target) or inspect.isasyncgenfunction(target):
        raise ConfigError(f"{name_of(target)} is a generator, whose stream can't be cached")
    view = View(setup, target, name or name_of(getattr(target, "view_class", target)))
    wrapper = wrap(view, target)
    own = dict(vars(wrapper))
    functools.update_wrapper(wrapper, target)
    vars(wrapper).update(own, **view.extras(is_async(target)))
    return wrapper


def name_of(target: Any) -> str:
    named = target if hasattr(target, "__qualname__") else getattr(target, "func", type(target))
    return f"{module_name(named.__module__)}.{named.__qualname__}"
