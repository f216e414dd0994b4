"""Every use of the private API of Flask, Werkzeug and Flask-Login."""

import sys
from functools import cache
from typing import Any

import flask
from flask import Flask, Response
from werkzeug.datastructures import Headers as ResponseHeaders

from cachelayer.web.adapters.support import find_problem
from cachelayer.web.http.adapter import Headers

LOGIN_USER = "_login_user"
"""The attribute of `g` in which Flask-Login keeps the user."""


@cache
def problem() -> str | None:
    """Why views can't be cached with this Flask, or None."""
    app = Flask(__name__)

    def context() -> Any:
        return app.test_request_context()

    def keeps_args() -> bool:
        request = context().request
        return request.args is vars(request)["args"]

    return find_problem(
        "flask",
        {
            "request context": lambda: hasattr(flask.globals, "request_ctx"),
            "session": lambda: "_session" in vars(context()),
            "list of callbacks": lambda: count_callbacks(context()) == 0,
            "request attributes": keeps_args,
            "list of headers": lambda: ResponseHeaders({"a": "b"})._list == [("a", "b")],
        },
    )


def current() -> tuple[Any, Any, Any, Any]:
    """The app, the request, its context and its session. The last two are None if there is a `problem`."""
    if problem():
        return _behind(flask.current_app), _behind(flask.request), None, None
    context = _behind(flask.globals.request_ctx)
    # The public `context.session` would mark the session as accessed.
    return context.app, context.request, context, context._session


def count_callbacks(context: Any) -> int:
    """How many functions `after_this_request` has registered."""
    return len(context._after_request_functions)


def hooks_after(context: Any) -> list[Any]:
    """The functions that Flask will call with the response, in their order."""
    by_blueprint = context.app.after_request_funcs
    groups = (reversed(by_blueprint.get(name, ())) for name in (*context.request.blueprints, None))
    return [*context._after_request_functions, *(hook for group in groups for hook in group)]


def load_login_user() -> None:
    _behind(sys.modules["flask_login"].current_user)


def make_response(app: Flask, body: bytes, status: int | str, headers: Headers) -> Response:
    """Skips the checks of the headers, which passed them when the view set them."""
    if problem():
        return app.response_class(body, status, list(headers))
    (checked := ResponseHeaders())._list[:] = headers
    response = app.response_class([body], status, checked)
    response.headers._list[:] = headers  # This drops the default content type.
    return response


def _behind(proxy: Any) -> Any:
    return proxy._get_current_object()
