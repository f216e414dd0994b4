"""The decorators and middleware that stand around a Django view."""

from collections.abc import Iterator
from types import FunctionType
from typing import Any

from django.conf import settings
from django.views import View

from cachelayer.web.adapters import django_internals as internals
from cachelayer.web.decorating import passing_results_on

_GZIP = "django.middleware.gzip.GZipMiddleware"


def layers(view: Any) -> Iterator[Any]:
    """A view and the functions that it wraps, down to the one that `as_view` made."""
    seen: list[Any] = []
    while view is not None and not any(view is each for each in seen):
        seen.append(view)
        yield view
        view = None if internals.class_of(view) else internals.wrapped_by(view)


def is_compressed_untouched(view: Any, wrapper: object) -> bool:
    """Whether the response of `wrapper`, inside the route's `view`, gets to `GZipMiddleware` unread."""
    middleware = list(settings.MIDDLEWARE)
    if _GZIP not in middleware:
        return False
    inner = middleware[middleware.index(_GZIP) :]
    is_known = all(each.startswith(("django.", "cachelayer.web.django.")) for each in inner)
    return is_known and _passes_on(view, wrapper)


def _passes_on(view: Any, wrapper: object) -> bool:
    for layer in layers(view):
        if layer is wrapper:
            return True
        if cls := internals.class_of(layer):
            owners = [base for base in cls.__mro__ if "dispatch" in vars(base)]
            is_known = all(base is View or base.__module__ == "django.contrib.auth.mixins" for base in owners)
            return is_known and _passes_on(getattr(cls, "get", None), wrapper)
        if type(layer) is not FunctionType or not (layer in passing_results_on or is_djangos(layer)):
            return False
    return False


def is_djangos(layer: Any, within: tuple[str, ...] = ("django.",)) -> bool:
    """Two of Django's wrappers only run the code that they were given."""
    if type(layer) is not FunctionType:
        return False
    decorators = [internals.middleware_class_in(each) or each for each in internals.decorators_in(layer)]
    given = internals.middleware_in(layer), *decorators
    modules = layer.__globals__.get("__name__"), *(each.__module__ for each in given if each)
    return all(str(module).startswith(within) for module in modules)
