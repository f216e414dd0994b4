"""`cached_view` for FastAPI and Starlette."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Unpack

from starlette.background import BackgroundTasks
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import Headers as RequestHeaders
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection, Request
from starlette.responses import Response

from cachelayer.cache import Cache
from cachelayer.core.calls import Ttl
from cachelayer.errors import ConfigError
from cachelayer.strategies.options import is_async
from cachelayer.web import fastapi_routes as routes
from cachelayer.web.decorating import F, decorate
from cachelayer.web.options import ViewOptions, read_setup
from cachelayer.web.portraits import portrait
from cachelayer.web.rules import Rules, canonical_query
from cachelayer.web.scope import watched_scope
from cachelayer.web.view import View
from cachelayer.web.visit import Headers, Reply, Visit
from cachelayer.web.watching import ABSENT, ADDRESS, QUERY, SESSION, Watch, disguised, watched_session

__all__ = ["cached_view"]

_ADDED = {"_cachelayer_request": Request, "_cachelayer_response": Response}
_PLAIN = {"_receive", "_send", "_stream_consumed", "_is_disconnected", "_form"}
_DERIVED = {"_url", "_base_url", "_headers", "_query_params", "_cookies", "_state"}
_FOR_THE_CACHE = (b"cache-control", b"vary", b"expires", b"set-cookie")
_TAKES_INJECTED = (("takes_injected_headers", True),)


def cached_view(cache: Cache, ttl: Ttl, **options: Unpack[ViewOptions]) -> Callable[[F], F]:
    """Cache the responses of an endpoint, a method or an `HTTPEndpoint` class. It goes below the route."""
    return partial(decorate, read_setup(cache, ttl, options), _wrap)


def _wrap(view: View, function: Callable[..., Any]) -> Callable[..., Any]:
    """The wrapper is async even for a sync view, so that hits and waiters take no thread."""
    blocks, (signature, names) = not is_async(function), routes.asking_for(function, _ADDED)
    request_name, response_name = names

    async def endpoint(*args: Any, **kwargs: Any) -> Any:
        request = kwargs.pop(request_name, None) if request_name in _ADDED else kwargs.get(request_name)
        injected = kwargs.pop(response_name, None) if response_name in _ADDED else kwargs.get(response_name)
        if request is None and (request := next((a for a in args if isinstance(a, Request)), None)) is None:
            raise ConfigError(f"{function.__name__} is a cached view, and was called without a request")
        return await view.serve(
            view.engine.asyncio, _Visit(request, injected, blocks, view.rules), function, args, kwargs
        )

    endpoint.__signature__ = signature  # type: ignore[attr-defined]
    return endpoint


class _Headers(RequestHeaders):
    def __init__(self, scope: Any, whole: Any, watch: Watch) -> None:
        super().__init__(raw=scope["headers"])
        self._whole, self._watch = RequestHeaders(raw=list(whole)), watch

    def getlist(self, key: str) -> list[str]:
        if key.lower() == "cookie":
            return super().getlist(key)
        return self._whole.getlist(key) if self._watch.ask_for_header(key.lower()) else []

    def __getitem__(self, key: str) -> str:
        if not (values := self.getlist(key)):
            raise KeyError(key)
        return values[0]

    def __contains__(self, key: Any) -> bool:
        return bool(self.getlist(key))


class _UndeclaredQuery(QueryParams):
    """A view that looks at the query itself may want more than it declared."""

    def __init__(self, watch: Watch, whole: Callable[[], QueryParams]) -> None:
        self._watch, self._whole = watch, whole

    def __getattr__(self, name: str) -> Any:
        self._watch.note(QUERY)
        return getattr(self._whole(), name)


class _Visit(Visit):
    plumbing = HTTPConnection, Response, BackgroundTasks, *routes.PLUMBING

    def __init__(self, request: Request, injected: Response | None, blocks: bool, rules: Rules) -> None:
        self._rules = rules
        self.request, self._injected, self._blocks = request, injected, blocks
        self._scope = scope = request.scope
        self.method, self.headers, self.path = scope["method"], scope["headers"], scope["path"]
        self.query, self.path_params = scope["query_string"].decode("latin-1"), scope.get("path_params", {})
        self._attributes = vars(request)
        self._from_dependencies = list(injected.raw_headers) if injected else []
        settled = [header for header in self._from_dependencies if header[0] in _FOR_THE_CACHE[:3]]
        status = injected and injected.status_code
        self.place = scope.get("scheme"), scope.get("root_path"), self.path, status and int(status), *settled
        if self.query and injected:
            self.declared_query = routes.declared_query(scope)
        if "user" in scope and getattr(scope["user"], "is_authenticated", scope["user"] is not None):
            self.identity = portrait(scope["user"]) or ()

    def header(self, name: str) -> str | None:
        wanted = name.encode("latin-1", "replace")
        values = [value for other, value in self.headers if other == wanted]
        return b"\n".join(values).decode("latin-1") if values else None

    def look_up(self, fact: str) -> object:
        scope, (kind, _, name) = self._scope, fact.partition(".")
        if kind in ("state", "scope", "request"):
            return {"state": scope.get("state", {}), "scope": scope}.get(kind, self._attributes).get(
                name, ABSENT
            )
        if fact == QUERY:
            return canonical_query(self.query, self._rules.any_query)
        if fact == SESSION:
            return dict(Request(scope).session) if "session" in scope else ABSENT
        if fact == ADDRESS:
            return (scope.get("client") or [None])[0]
        return Request(scope).cookies.get(fact.removeprefix("cookie:"))

    @contextmanager
    def watching(self, watch: Watch) -> Iterator[None]:
        request, whole, session = self.request, self._scope, self._scope.get("session")
        state = watch.state(whole.setdefault("state", {}), "state.")
        scope = watched_scope(whole, watch, state=state)
        shown = {
            "scope": scope,
            "_headers": _Headers(scope, self.headers, watch),
            "_cookies": watch.cookies(request.cookies),
        }
        if self._injected and not watch.rules.named_query:
            shown["_query_params"] = _UndeclaredQuery(watch, lambda: QueryParams(self.fact(QUERY)))  # type: ignore[arg-type]
        before = self.look_up(SESSION) if session is not None and not hasattr(session, "modified") else None
        try:
            with (
                disguised(
                    request, shown, _PLAIN, _DERIVED.__contains__, lambda n: watch.note(f"request.{n}")
                ),
                watched_session(session, watch),
            ):
                yield
        finally:
            if before is not None:  # Another middleware's session, which keeps no flags.
                watch.note(SESSION)
                if before != self.look_up(SESSION):
                    watch.sign = "session-changed"
            if self._injected and "set-cookie" in self._injected.headers:
                watch.sign = "set-cookie"
            state.write_back()
            scope.write_back()

    async def call(self, view: Callable[[], Any]) -> Any:
        result = await run_in_threadpool(view) if self._blocks else view()
        return await result if inspect.isawaitable(result) else result

    async def render(self, view: Callable[[], Any]) -> Any:
        self._takes_injected = False
        if self._injected is None:
            return await self.call(view)
        response, self._takes_injected = await routes.respond(
            self.request, self._injected, view, self._blocks
        )
        return response

    def take_apart(self, response: Response) -> Reply:
        raw = list(response.raw_headers)
        for header in self._from_dependencies if self._takes_injected else ():
            if header in raw and header[0] not in _FOR_THE_CACHE:  # They run for every request.
                raw.remove(header)
        headers = [(name.decode("latin-1"), value.decode("latin-1")) for name, value in raw]
        body = bytes(response.body) if hasattr(response, "body") else None
        return Reply(
            int(response.status_code), headers, body, _TAKES_INJECTED if self._takes_injected else ()
        )

    def build(self, status: int, headers: Headers, body: bytes, extras: Any, own: Any) -> Any:
        response = Response.__new__(Response)
        response.status_code, response.body, response.background = status, body, own and own.background
        response.raw_headers = raw = [
            (name.lower().encode("latin-1"), v.encode("latin-1")) for name, v in headers
        ]
        if extras and self._from_dependencies:
            replaced = {name for name, _ in raw} - {b"link"}
            raw += [header for header in self._from_dependencies if header[0] not in replaced]
        return response

    def mark(self, result: Any, headers: Headers) -> Any:
        if response := result if isinstance(result, Response) else self._injected:
            for name, value in headers:
                response.headers.setdefault(name, value)
        return result

    def status_of(self, error: Exception) -> int | None:
        return error.status_code if isinstance(error, HTTPException) else None
