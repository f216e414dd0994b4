"""Which route a path is for, before the app has said, so that /item/1 and /item/2 have one quota."""

import sys
from contextlib import suppress
from typing import Any

NO_ROUTE = "(no route)"


def framework_of(app: Any) -> Any:
    """The Flask, Django or Starlette app inside other middleware, or None."""
    for _ in range(50):
        app = getattr(app, "__self__", app)  # Flask's `wsgi_app`.
        if app is None or any(hasattr(app, name) for name in ("url_map", "resolve_request", "routes")):
            return app
        app = getattr(app, "app", None) or getattr(app, "application", None)
    return None


def route_of(app: Any, path: str, request: Any) -> str:
    if hasattr(app := framework_of(app), "url_map"):
        return _in_flask(app, request)
    if hasattr(app, "resolve_request"):
        return _in_django(path)
    return _in_starlette(app.routes, path) if app else NO_ROUTE


def _in_flask(app: Any, environ: Any) -> str:
    with suppress(sys.modules["werkzeug.exceptions"].HTTPException):
        adapter = app.url_map.bind_to_environ(
            environ, server_name=app.config["SERVER_NAME"] if app.subdomain_matching else None
        )
        return str(adapter.match(return_rule=True)[0].rule)
    return NO_ROUTE


def _in_django(path: str) -> str:
    from django.urls import Resolver404, resolve

    with suppress(Resolver404):
        return resolve(path).route or "/"
    return NO_ROUTE


def _in_starlette(routes: Any, path: str) -> str:
    flatten = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
    for route in flatten(routes):
        if (pattern := getattr(route, "path_regex", None)) and (match := pattern.match(path)):
            inner = getattr(route, "routes", None)  # A mounted app's.
            return str(route.path) + (_in_starlette(inner, "/" + match["path"]) if inner else "")
    return NO_ROUTE
