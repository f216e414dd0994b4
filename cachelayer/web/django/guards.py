"""Running a view's decorators and mixins without the view itself, so that they can refuse a hit."""

from collections.abc import Callable
from functools import wraps
from types import MethodType
from typing import Any

from asgiref.sync import iscoroutinefunction

from cachelayer.web.adapters import django_internals as internals
from cachelayer.web.adapters.django_layers import layers

_Replace = Callable[[Any], Callable[..., Any]]


class Passed(BaseException):
    """The request has got past all guards. No `except Exception` in a guard stops this on its way out."""


def guards_of(view: Any) -> Any:
    """A copy of the view that raises `Passed` where its own code would begin. None if none can be made."""
    return _copy(view, _stop_for)


def announcing(view: Any, announce: Callable[[], object]) -> Any:
    """A copy of the view that calls `announce` where its own code begins."""

    def replace(own: Any) -> Callable[..., Any]:
        def run(*args: Any, **kwargs: Any) -> Any:
            announce()
            return own(*args, **kwargs)

        async def run_async(*args: Any, **kwargs: Any) -> Any:
            return await run(*args, **kwargs)

        return wraps(own)(run_async if iscoroutinefunction(own) else run)

    return _copy(view, replace)


def handler_name(view: Any) -> str:
    """The method that answers a GET. A viewset calls it `list`, for example."""
    return str((getattr(view, "actions", None) or {"get": "get"}).get("get", ""))


def has_guards(view: Any) -> bool:
    return bool(internals.class_of(view)) or len(list(layers(view))) > 1


def _copy(view: Any, replace: _Replace) -> Any:
    *wrappers, inner = layers(view)
    cls = internals.class_of(inner)
    copy = _with_handlers(inner, cls, replace) if cls else replace(inner)
    for wrapper in reversed(wrappers):
        copy, inner = copy and internals.with_replaced(wrapper, inner, copy), wrapper
    return copy


def _with_handlers(view: Any, cls: Any, replace: _Replace) -> Any:
    """The instance gets the handlers. A subclass would show in `type(self)` and in the class's hooks."""
    names = [name for name in (handler_name(view), "head") if hasattr(cls, name)]
    handlers = {name: _copy(getattr(cls, name), replace) for name in names}
    if handler_name(view) not in handlers or None in handlers.values():
        return None

    @wraps(cls, updated=())
    def make(**options: Any) -> Any:
        instance = cls(**options)
        for name, handler in handlers.items():
            # A static method, or a handler that the instance was given, takes no `self`.
            if getattr(getattr(instance, name), "__self__", None) is instance:
                setattr(instance, name, MethodType(handler, instance))
        return instance

    return internals.with_replaced(view, cls, make)


def _stop_for(view: Any) -> Callable[..., Any]:
    """It has the view's name and attributes, since a guard may go by those."""

    def stop(*args: Any, **kwargs: Any) -> None:
        raise Passed

    async def stop_async(*args: Any, **kwargs: Any) -> None:
        raise Passed

    return wraps(view)(stop_async if iscoroutinefunction(view) else stop)
