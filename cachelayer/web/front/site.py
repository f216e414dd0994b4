"""What the middleware can find out about the app behind it: its settings, its views and its release."""

import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from cachelayer.config import Settings
from cachelayer.release.fingerprint import release_of
from cachelayer.web.middleware.routes import framework_of


class Site(NamedTuple):
    app: Any
    settings: Mapping[str, object]
    parts: tuple[object, ...]


class _Holder:
    """Stands for an app that takes no attributes, or that is its own view and so needs a fingerprint."""


def describe_site(wrapped: Any, cache_settings: Settings, release: str) -> Site:
    """Call once the app has its routes. `release` is that of the code that wrapped it."""
    framework = framework_of(wrapped)
    app = framework or wrapped
    views = list(_views_of(app))
    one_of_each_package = {str(getattr(view, "__module__", "")).partition(".")[0]: view for view in views}
    releases = sorted({release, *(release_of(cache_settings, view) for view in one_of_each_package.values())})
    config = getattr(app, "config", None)
    settings = config if isinstance(config, Mapping) else getattr(getattr(app, "state", None), "_state", {})
    if framework is None:  # Its routes may be hidden. A store of its own keeps it apart from a look-alike.
        settings = {**settings, "(store)": []}
    holder = app if framework and hasattr(app, "__dict__") else _Holder()
    return Site(holder, dict(settings), (releases, views, _django_site(app)))


def _views_of(app: Any) -> Iterator[Any]:
    if hasattr(app, "view_functions"):
        yield from app.view_functions.values()
    elif hasattr(app, "routes"):
        flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
        for route in flatten(app.routes):
            if view := getattr(route, "endpoint", None) or getattr(route, "callback", None):  # Or Bottle's.
                yield view
            elif hasattr(route, "routes"):
                yield from _views_of(route)
            else:  # Litestar's. It adds its own in an order that differs between processes.
                views = [handler.fn for handler in getattr(route, "route_handlers", ())]
                yield from (view for view in views if not str(view.__module__).startswith("litestar."))
    elif not hasattr(app, "resolve_request"):
        yield app


def _django_site(app: Any) -> object:
    if not hasattr(app, "resolve_request"):
        return None
    settings = sys.modules["django.conf"].settings
    names = [each.get("NAME") for each in settings.DATABASES.values()]
    return settings.ROOT_URLCONF, [str(name) for name in names if name]  # Django adds a nameless one later.
