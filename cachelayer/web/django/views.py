"""`cached_view`, in each of the ways that Django's views are decorated."""

import functools
import inspect
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any, Unpack

from asgiref.sync import iscoroutinefunction
from django.http import HttpRequest
from django.views import View as ClassBasedView

from cachelayer.backend import run
from cachelayer.cache import Cache
from cachelayer.core.calls import Ttl
from cachelayer.errors import ConfigError
from cachelayer.strategies.identity import layers_of
from cachelayer.web.decorating import ViewDecorator, decorate, name_of
from cachelayer.web.django.visits import DjangoVisit
from cachelayer.web.options import ViewOptions, read_setup
from cachelayer.web.view import View


def cached_view(cache: Cache, ttl: Ttl, **options: Unpack[ViewOptions]) -> ViewDecorator:
    """Cache the responses of a view, a method or a class, also by `method_decorator`. Put guards above it."""
    setup = read_setup(cache, ttl, options)
    by_class: dict[tuple[type, str], View] = {}

    def for_one_request(instance: object, method: Any) -> Any:
        place = type(instance), method.__name__
        if place not in by_class:
            name = f"{name_of(place[0])}.{method.__name__}"
            by_class[place] = View(setup, getattr(method, "__func__", method), name, is_bound=True)
        return _wrap(by_class[place], method, instance)

    def decorator(target: Any) -> Any:
        if (
            getattr(target, "__module__", None) == "django.utils.decorators"
        ):  # `method_decorator` tries it out.
            return target
        if hasattr(target, "cls") and "rest_framework.views" in sys.modules and not isinstance(target, type):
            raise ConfigError(
                "put @cached_view below @api_view, or on the class, so that authentication runs before it"
            )
        if getattr(getattr(target, "__code__", None), "co_qualname", "") == "View.as_view.<locals>.view":
            cls = target.view_class  # Its mixins must run on every request, so the cache goes inside.
            names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
            cached = decorate(setup, _wrap, type(cls)(cls.__name__, (cls,), names))
            rebuilt = cached.as_view(**target.view_initkwargs)
            vars(rebuilt).update(
                vars(target) | {name: getattr(cached.get, name) for name in ("invalidate_all", "stats")}
            )
            return rebuilt
        # `method_decorator` decorates anew for each request.
        bound = [layer.func for layer in layers_of(target) if isinstance(layer, functools.partial)]
        instance = bound[0].__self__ if bound and inspect.ismethod(bound[0]) else None
        if not hasattr(instance, "dispatch"):
            instance = None
        if getattr(target, "__name__", None) != "dispatch":
            if instance is None:
                return decorate(setup, _wrap, target)
            return functools.wraps(target)(for_one_request(instance, target))

        @functools.wraps(target)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            """Caches the handler instead, since `dispatch` is where mixins and DRF check permissions."""
            view = args[0] if instance is None else instance
            for verb in ("get", "head"):
                if handler := getattr(view, verb, None):
                    setattr(view, verb, for_one_request(view, handler))
            return target(*args, **kwargs)

        return dispatch

    return decorator


def _wrap(view: View, function: Callable[..., Any], instance: object = None) -> Callable[..., Any]:
    def blocking(*args: Any, **kwargs: Any) -> Any:
        return run(view.serve(view.engine.blocking, _visit(args, instance, False), function, args, kwargs))

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await view.serve(view.engine.asyncio, _visit(args, instance, True), function, args, kwargs)

    return awaited if iscoroutinefunction(function) else blocking


def _visit(args: tuple[Any, ...], instance: object, is_async: bool) -> DjangoVisit:
    for request in args:
        if isinstance(request, HttpRequest):
            visit = DjangoVisit(request, is_async)
            visit.instance = args[0] if isinstance(args[0], ClassBasedView) else instance
            return visit
        if hasattr(request, "accepted_renderer"):
            return import_module("cachelayer.web.django.rest").RestVisit(request, is_async)  # type: ignore[no-any-return]
    raise ConfigError("a cached view was called without a request")
