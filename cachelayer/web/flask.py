"""`cached_view` and `rate_limit` for Flask."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, Unpack
from urllib.parse import parse_qsl

from flask import Flask, Response
from flask.globals import app_ctx, request_ctx
from flask.views import View as ClassBasedView
from jinja2 import FileSystemLoader
from werkzeug.datastructures import EnvironHeaders, ImmutableMultiDict
from werkzeug.datastructures import Headers as ResponseHeaders
from werkzeug.exceptions import HTTPException
from werkzeug.local import LocalProxy
from werkzeug.utils import cached_property

from cachelayer.backend import run
from cachelayer.cache import Cache
from cachelayer.core.policy import Ttl
from cachelayer.strategies.options import is_async
from cachelayer.traffic import RateLimiter
from cachelayer.web.adapters.flask_data import Unfinished, finish, unfinished, unpacked
from cachelayer.web.decorating import F, Interceptor, ViewDecorator, decorate, passing_results_on
from cachelayer.web.fingerprints.configuration import added_attributes
from cachelayer.web.fingerprints.objects import fingerprint_of
from cachelayer.web.http.adapter import Headers, ResponseParts
from cachelayer.web.http.environ import EnvironAdapter
from cachelayer.web.http.responses import add_headers
from cachelayer.web.http.tracking import ABSENT, ADDRESS, SESSION, TrackedDict, Tracker, tracking_attributes
from cachelayer.web.middleware.clients import id_of
from cachelayer.web.middleware.limits import AnyRules, LimitOptions, limiting
from cachelayer.web.pages.options import ViewOptions
from cachelayer.web.pages.view import caching

__all__ = ["cached_view", "rate_limit"]

_LOGIN = "_login_user"
_PLAIN = {"scheme", "server", "root_path", "path", "host", "shallow", "json_module", "trusted_hosts"}
_PLAIN |= {"url_rule", "view_args", "routing_exception"}


def cached_view(cache: Cache, ttl: Ttl, **options: Unpack[ViewOptions]) -> ViewDecorator:
    """Cache the responses of a view, a method or a `View` class. It goes below the route and any guard."""
    return partial(decorate, caching(cache, ttl, options), _wrap)


def rate_limit(
    where: Cache | RateLimiter, rules: AnyRules = None, **options: Unpack[LimitOptions]
) -> Callable[[F], F]:
    """Answer 429 beyond a limit, such as "20/s" for each address. It goes above `cached_view`."""
    return partial(decorate, limiting(where, rules, options), _wrap)


def _wrap(view: Interceptor, function: Callable[..., Any]) -> Callable[..., Any]:
    def blocking(*args: Any, **kwargs: Any) -> Any:
        adapter = FlaskAdapter(wrapper)
        instance = getattr(function, "__self__", args[0] if args else None)
        if isinstance(instance, ClassBasedView) and instance.init_every_request:
            adapter.instance = instance
        return run(view.serve(view.engine.blocking, adapter, function, args, kwargs))

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        """Flask makes an event loop for each request, on which no connection would last."""
        from asgiref.sync import sync_to_async

        return await sync_to_async(blocking)(*args, **kwargs)

    wrapper = awaited if is_async(function) else blocking
    return wrapper


class _Cookies(TrackedDict, ImmutableMultiDict[str, str]):  # type: ignore[misc]
    def getlist(self, key: str, type: Any = None) -> Any:
        self._admit(key)
        return super().getlist(key, type)


class _Headers(EnvironHeaders):
    def __init__(self, environ: TrackedDict, show_all: Callable[[], None]) -> None:
        super().__init__(environ)
        self._show_all = show_all

    def getlist(self, key: str, type: Any = None) -> Any:
        return [] if (value := self.get(key, type=type)) is None else [value]

    def __iter__(self) -> Iterator[tuple[str, str]]:
        self._show_all()
        return super().__iter__()


class FlaskAdapter(EnvironAdapter):
    usual_attributes = ("api", "mediatypes")  # Flask-RESTX's and Flask-RESTful's.

    def __init__(self, wrapper: object) -> None:
        self._wrapper = wrapper
        self._context = context = request_ctx._get_current_object()  # type: ignore[attr-defined]
        self.app, self.request = context.app, (request := context.request)
        self.app_settings, self.environ = context.app.config, (environ := request.environ)
        self.headers, self.method, self.path_params = environ.items(), request.method, request.view_args or {}
        self.path, self.query = request.root_path + request.path, environ.get("QUERY_STRING", "")
        self._attributes, self.session = vars(request), context._session
        self._changed = {}  # If `before_request` has replaced the parameters, the view must see those.
        if (given := self._attributes.get("args")) is not None and given != ImmutableMultiDict(
            parse_qsl(self.query, True)
        ):
            self._changed["args"] = given
        changes = fingerprint_of(list(given.lists())) if self._changed else None
        self.base_key = request.scheme, self.server(), request.root_path, request.path, changes
        self._has_logins = hasattr(self.app, "login_manager")
        if self._has_logins and getattr(user := self._g.get(_LOGIN), "is_authenticated", False):
            self.identity = user

    async def user_id(self) -> object:
        logged_in = id_of(self.look_up(f"g.{_LOGIN}")) if self._has_logins else None
        return id_of(self._g.get("user")) if logged_in is None else logged_in

    def route(self) -> str:
        return str(self.request.endpoint)

    def app_parts(self) -> Iterable[object]:
        app = self.app
        yield app.import_name, app.template_folder, app.static_url_path, list(app.blueprints)
        yield added_attributes(app, Flask(__name__)), app.extensions
        yield app.jinja_env.globals, app.jinja_env.loader, _functions(app.template_context_processors)
        yield (
            app.jinja_env.filters,
            app.jinja_env.tests,
            app.jinja_env.policies,
            sorted(app.jinja_env.extensions),
        )
        yield [(r.rule, r.endpoint, r.defaults, r.subdomain, r.host) for r in app.url_map.iter_rules()]
        yield _functions(app.url_default_functions), app.url_build_error_handlers
        yield type(app.json), {name: value for name, value in vars(app.json).items() if name[0] != "_"}
        if (
            type(app.jinja_loader) is not FileSystemLoader
        ):  # That one has the folder where the app is unpacked.
            yield app.jinja_loader
        if self.rules.ignores_values:  # What else these leave for the view counts by itself.
            yield _functions(app.before_request_funcs)

    def load_early(self) -> None:
        """Flask-Login loads the user for any template, and reads the client's address as it does."""
        with suppress(Exception):  # Then the view will meet it, if it does ask.
            self.look_up(f"g.{_LOGIN}")
        super().load_early()

    @cached_property
    def _cookies(self) -> Any:
        return self.request.cookies

    @cached_property
    def _g(self) -> dict[str, Any]:
        return vars(app_ctx.g)

    def look_up(self, dependency: str) -> object:
        kind, _, name = dependency.partition(".")
        if kind == "g":
            if name == _LOGIN and self._has_logins and name not in self._g:
                sys.modules["flask_login"].current_user._get_current_object()
            return self._g.get(name, ABSENT)
        if kind == "request":
            return self._attributes.get(name, ABSENT)
        if dependency == SESSION:
            return [dict(self._context.session), getattr(self.session, "sid", None) if self.session else None]
        if dependency.startswith("cookie:"):
            return self._cookies.getlist(dependency[7:])
        return self._attributes["remote_addr"] if dependency == ADDRESS else super().look_up(dependency)

    @contextmanager
    def tracking(self, tracker: Tracker) -> Iterator[None]:
        request, context, g = self.request, self._context, app_ctx.g
        cls, callbacks = type(request), len(context._after_request_functions)
        lazy = {}
        if tracker.rules.public and (user := self._g.get(_LOGIN)):  # Few templates look at the user they get.
            lazy[_LOGIN] = LocalProxy(lambda: tracker.note(f"g.{_LOGIN}") and user)
        environ, state = self.tracked_environ(tracker), tracker.state(self._g, "g.", **lazy)
        shown = {
            "environ": environ,
            "headers": _Headers(environ, partial(self.show_all_headers, environ, tracker)),
            "cookies": tracker.cookies(self._cookies, _Cookies),
            "method": "GET",
            "query_string": tracker.query.encode(),
            **self._changed,
        }

        def is_derived(name: str) -> bool:
            return isinstance(getattr(cls, name, None), cached_property)

        def ask(name: str) -> bool:
            return tracker.note(ADDRESS if name == "remote_addr" else f"request.{name}")

        object.__setattr__(g, "__dict__", state)
        try:
            with tracking_attributes(request, shown, _PLAIN, is_derived, ask):
                yield
        finally:
            object.__setattr__(g, "__dict__", self._g)
            if any("csrf" in name for name in state.keys()):  # noqa: SIM118
                tracker.private_reason = "csrf-token"
            if len(context._after_request_functions) > callbacks:
                tracker.private_reason = "after-this-request"
            state.write_back()
            environ.write_back()

    async def call(self, view: Callable[[], Any]) -> Any:
        result = view()
        return self.app.async_to_sync(_awaited)(result) if hasattr(result, "__await__") else result

    async def render(self, view: Callable[[], Any]) -> Any:
        result = await self.call(view)
        outermost = self.app.view_functions.get(self.request.endpoint)
        while inspect.isfunction(outermost) and outermost in passing_results_on:
            outermost = vars(outermost)["__wrapped__"]
        return self.app.make_response(result) if outermost is self._wrapper else unfinished(self.app, result)

    def parts_of(self, response: Response) -> ResponseParts:
        headers = response.headers.to_wsgi_list()
        if isinstance(response, Unfinished):
            return ResponseParts(
                response.status_code, headers, response.packed(), (("status", None),), is_final=False
            )
        is_whole = response.is_sequence and not response.direct_passthrough
        body = response.get_data() if is_whole else None
        return ResponseParts(response.status_code, headers, body, (("status", response.status),))

    def build(self, status: int, headers: Headers, body: bytes, extras: Any, own: Any) -> Any:
        status_line = extras[0][1] if extras and status != 304 else status
        if status_line is None:
            self._context._after_request_functions.append(partial(finish, headers, self.environ))
            return own.result if own else unpacked(body)
        (checked := ResponseHeaders())._list[:] = headers  # That was done when the view set them.
        response = self.app.response_class([body], status_line, checked)
        response.headers._list[:] = headers  # Without a default content type.
        if own:
            response.call_on_close(own.close)
        return response

    def mark(self, result: Any, headers: Headers) -> Any:
        def finish_marking(response: Response) -> Response:
            add_headers(response.headers, headers, self.is_public)
            # The cache has kept the validators from `send_file`.
            if (
                response.direct_passthrough
                and response.status_code == 200
                and "Cache-Status" in response.headers
            ):
                response.make_conditional(self.environ)
            return response

        self._context._after_request_functions.append(finish_marking)
        return result.result if isinstance(result, Unfinished) else result

    def status_of(self, error: Exception) -> int | None:
        if not isinstance(error, HTTPException):
            return None
        return error.code or (error.response.status_code if error.response else 500)


def _functions(by_blueprint: Mapping[Any, list[Any]]) -> list[Any]:
    return [function for functions in by_blueprint.values() for function in functions]


async def _awaited(result: Any) -> Any:
    return await result
