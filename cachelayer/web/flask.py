"""`cached_view` for Flask."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Unpack

from flask import Response
from flask.globals import app_ctx, request_ctx
from werkzeug.datastructures import EnvironHeaders, ImmutableMultiDict
from werkzeug.exceptions import HTTPException
from werkzeug.utils import cached_property

from cachelayer.backend import run
from cachelayer.cache import Cache
from cachelayer.core.calls import Ttl
from cachelayer.strategies.options import is_async
from cachelayer.web.decorating import F, decorate
from cachelayer.web.environ import EnvironVisit
from cachelayer.web.options import ViewOptions, read_setup
from cachelayer.web.portraits import portrait
from cachelayer.web.view import View
from cachelayer.web.visit import Headers, Reply
from cachelayer.web.watching import ABSENT, ADDRESS, SESSION, Watch, Watched, disguised, watched_session

__all__ = ["cached_view"]

_PLAIN = {"scheme", "server", "root_path", "path", "host", "shallow", "json_module", "trusted_hosts"}
_PLAIN |= {"url_rule", "view_args", "routing_exception"}


def cached_view(cache: Cache, ttl: Ttl, **options: Unpack[ViewOptions]) -> Callable[[F], F]:
    """Cache the responses of a view, a method or a `View` class. It goes below the route and any guard."""
    return partial(decorate, read_setup(cache, ttl, options), _wrap)


def _wrap(view: View, function: Callable[..., Any]) -> Callable[..., Any]:
    def blocking(*args: Any, **kwargs: Any) -> Any:
        return run(view.serve(view.engine.blocking, _Visit(), function, args, kwargs))

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        """Flask makes an event loop for each request, on which no connection would last."""
        from asgiref.sync import sync_to_async

        return await sync_to_async(blocking)(*args, **kwargs)

    return awaited if is_async(function) else blocking


class _Cookies(Watched, ImmutableMultiDict[str, str]):  # type: ignore[misc]
    def getlist(self, key: str, type: Any = None) -> Any:
        self._admit(key)
        return super().getlist(key, type)


class _Headers(EnvironHeaders):
    def getlist(self, key: str, type: Any = None) -> Any:
        self.get(key)  # Lets it into the environment, which is then searched.
        return super().getlist(key, type)


class _Visit(EnvironVisit):
    def __init__(self) -> None:
        self._context = context = request_ctx._get_current_object()  # type: ignore[attr-defined]
        self._app, self.request = context.app, (request := context.request)
        self.environ = environ = request.environ
        self.headers, self.method, self.path_params = environ.items(), request.method, request.view_args or {}
        self.path, self.query = request.root_path + request.path, environ.get("QUERY_STRING", "")
        self.place = request.scheme, self.server(), request.root_path, request.path
        self._attributes = vars(request)
        # Flask-Login does this for any template, and reads the client's address as it does.
        if hasattr(self._app, "login_manager"):
            user = sys.modules["flask_login"].current_user._get_current_object()
            self.identity = portrait(user) if user.is_authenticated else None

    @cached_property
    def _cookies(self) -> Any:
        return self.request.cookies

    @cached_property
    def _g(self) -> dict[str, Any]:
        return vars(app_ctx.g)

    def look_up(self, fact: str) -> object:
        kind, _, name = fact.partition(".")
        if kind == "g":
            return self._g.get(name, ABSENT)
        if kind == "request":
            return self._attributes.get(name, ABSENT)
        if fact == SESSION:
            return dict(self._context.session)
        if fact.startswith("cookie:"):
            return self._cookies.getlist(fact[7:])
        return self._attributes["remote_addr"] if fact == ADDRESS else super().look_up(fact)

    @contextmanager
    def watching(self, watch: Watch) -> Iterator[None]:
        request, context, g = self.request, self._context, app_ctx.g
        cls, callbacks = type(request), len(context._after_request_functions)
        environ, state = self.watched_environ(watch), watch.state(self._g, "g.")
        shown = {
            "environ": environ,
            "headers": _Headers(environ),
            "cookies": watch.cookies(self._cookies, _Cookies),
            "method": "GET",
            "query_string": watch.query.encode(),
        }

        def is_derived(name: str) -> bool:
            return isinstance(getattr(cls, name, None), cached_property)

        def ask(name: str) -> bool:
            return watch.note(ADDRESS if name == "remote_addr" else f"request.{name}")

        object.__setattr__(g, "__dict__", state)
        try:
            with disguised(request, shown, _PLAIN, is_derived, ask), watched_session(context._session, watch):
                yield
        finally:
            object.__setattr__(g, "__dict__", self._g)
            if any("csrf" in name for name in state.keys()):  # noqa: SIM118
                watch.sign = "csrf-token"
            if len(context._after_request_functions) > callbacks:
                watch.sign = "after-this-request"
            state.write_back()
            environ.write_back()

    async def call(self, view: Callable[[], Any]) -> Any:
        result = view()
        return self._app.async_to_sync(_awaited)(result) if hasattr(result, "__await__") else result

    async def render(self, view: Callable[[], Any]) -> Any:
        return self._app.make_response(await self.call(view))

    def take_apart(self, response: Response) -> Reply:
        is_whole = response.is_sequence and not response.direct_passthrough
        body = response.get_data() if is_whole else None
        return Reply(
            response.status_code, response.headers.to_wsgi_list(), body, (("status", response.status),)
        )

    def build(self, status: int, headers: Headers, body: bytes, extras: Any, own: Any) -> Any:
        response = self._app.response_class([body], extras[0][1] if extras and status != 304 else status)
        response.headers._list[:] = headers  # They were checked when the view set them.
        if own:
            response.call_on_close(own.close)
        return response

    def mark(self, result: Any, headers: Headers) -> Any:
        response = self._app.make_response(result)
        for name, value in headers:
            response.headers.setdefault(name, value)
        if response.direct_passthrough and response.status_code == 200:  # As `send_file` would have.
            response.make_conditional(self.environ)
        return response

    def status_of(self, error: Exception) -> int | None:
        if not isinstance(error, HTTPException):
            return None
        return error.code or (error.response.status_code if error.response else 500)


async def _awaited(result: Any) -> Any:
    return await result
