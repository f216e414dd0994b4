"""Running a view's decorators and mixins without the view itself, so that they can refuse a hit."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from asgiref.sync import iscoroutinefunction

from cachelayer.web.adapters import django_internals as internals
from cachelayer.web.adapters.django_layers import layers


class Passed(BaseException):
    """The request has got past all guards. No `except Exception` in a guard stops this on its way out."""


def guards_of(view: Any) -> Any:
    """A copy of the view that raises `Passed` where its own code would begin. None if none can be made."""
    *wrappers, inner = layers(view)
    if str(getattr(inner, "__module__", "")).startswith("ninja."):  # It authenticates inside its one view.
        return None
    cls = internals.class_of(inner)
    guards = _with_subclass(inner, cls) if cls else _stop_for(inner)
    for wrapper in reversed(wrappers):
        guards, inner = guards and internals.with_replaced(wrapper, inner, guards), wrapper
    return guards


def handler_name(view: Any) -> str:
    """The method that answers a GET. A viewset calls it `list`, for example."""
    return str((getattr(view, "actions", None) or {"get": "get"}).get("get", ""))


def has_guards(view: Any) -> bool:
    return bool(internals.class_of(view)) or len(list(layers(view))) > 1


def _with_subclass(view: Any, cls: Any) -> Any:
    names = [name for name in (handler_name(view), "head") if hasattr(cls, name)]
    handlers = {name: guards_of(getattr(cls, name)) for name in names}
    if handler_name(view) not in handlers or None in handlers.values():
        return None
    same = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    return internals.with_replaced(view, cls, type(cls)(cls.__name__, (cls,), same | handlers))


def _stop_for(view: Any) -> Callable[..., Any]:
    """It has the view's name and attributes, since a guard may go by those."""

    def stop(*args: Any, **kwargs: Any) -> None:
        raise Passed

    async def stop_async(*args: Any, **kwargs: Any) -> None:
        raise Passed

    return wraps(view)(stop_async if iscoroutinefunction(view) else stop)
