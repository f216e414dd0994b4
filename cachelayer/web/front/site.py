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


def describe_site(wrapped: Any, cache_settings: Settings, release: str) -> Site:
    """Call once the app has its routes. `release` is that of the code that wrapped it."""
    app = framework_of(wrapped) or wrapped
    views = list(_views_of(app))
    one_of_each_package = {str(getattr(view, "__module__", "")).partition(".")[0]: view for view in views}
    releases = sorted({release, *(release_of(cache_settings, view) for view in one_of_each_package.values())})
    config = getattr(app, "config", None)
    settings = config if isinstance(config, Mapping) else vars(getattr(app, "state", Site)).get("_state", {})
    return Site(app, dict(settings), (releases, views, _django_site(app)))


def _views_of(app: Any) -> Iterator[Any]:
    if hasattr(app, "view_functions"):
        yield from app.view_functions.values()
    elif hasattr(app, "routes"):
        flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
        for route in flatten(app.routes):
            endpoint = getattr(route, "endpoint", None)
            yield from [endpoint] if endpoint else _views_of(route) if hasattr(route, "routes") else ()
    elif not hasattr(app, "resolve_request"):
        yield app


def _django_site(app: Any) -> object:
    if not hasattr(app, "resolve_request"):
        return None
    settings = sys.modules["django.conf"].settings
    return settings.ROOT_URLCONF, [str(each.get("NAME")) for each in settings.DATABASES.values()]
