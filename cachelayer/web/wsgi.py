"""Middleware for any WSGI app: Flask or Django."""

from collections.abc import Callable, Iterable, Iterator
from http import HTTPStatus
from typing import Any, Unpack
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from cachelayer.backend import run
from cachelayer.cache import Cache
from cachelayer.traffic import Place, RateLimiter, WaitingRoom
from cachelayer.web.http.adapter import RequestAdapter, ResponseParts
from cachelayer.web.http.environ import header_in
from cachelayer.web.http.responses import with_added
from cachelayer.web.middleware.limits import AnyRules, LimitOptions
from cachelayer.web.middleware.policy import MiddlewarePolicy
from cachelayer.web.middleware.rate_limit import RateLimitPolicy
from cachelayer.web.middleware.routes import route_of
from cachelayer.web.middleware.waiting_room import WaitingRoomPolicy

__all__ = ["RateLimitMiddleware", "WaitingRoomMiddleware"]


class _Adapter(RequestAdapter):
    def __init__(self, environ: WSGIEnvironment, app: WSGIApplication) -> None:
        self.request, self._app, self.is_secure = environ, app, environ.get("wsgi.url_scheme") == "https"
        self.path = environ.get("PATH_INFO", "").encode("latin-1", "replace").decode(errors="replace")

    def header(self, name: str) -> str | None:
        return header_in(self.request, name)

    def peer_address(self) -> object:
        return self.request.get("REMOTE_ADDR")

    async def user_id(self) -> object:
        return self.request.get("REMOTE_USER")

    def route(self) -> str:
        return route_of(self._app, self.path, self.request)


class _Body:
    """Says when it has been sent to its end, or closed."""

    def __init__(self, chunks: Iterable[bytes], done: Callable[[], None]) -> None:
        self._chunks, self._to_do = chunks, [done]

    def __iter__(self) -> Iterator[bytes]:
        for chunk in self._chunks:  # noqa: UP028  # `yield from` would close it a second time.
            yield chunk
        self.__del__()

    def close(self) -> None:
        try:
            if hasattr(self._chunks, "close"):
                self._chunks.close()
        finally:
            self.__del__()

    def __del__(self) -> None:
        if self._to_do:
            self._to_do.pop()()


class _Middleware:
    def __init__(self, app: WSGIApplication, policy: MiddlewarePolicy) -> None:
        self.app, self._policy = app, policy

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        policy, adapter = self._policy, _Adapter(environ, self.app)
        if policy.exempts(adapter.path):
            return self.app(environ, start_response)
        result = run(policy.admit(policy.engine.blocking, adapter))
        if isinstance(result, ResponseParts):
            start_response(f"{result.status} {HTTPStatus(result.status).phrase}", list(result.headers))
            return [] if environ["REQUEST_METHOD"] == "HEAD" else [result.body or b""]

        def start_with_headers(status: str, headers: Any, *error: Any, **named: Any) -> Any:
            return start_response(status, with_added(headers, result), *error, **named)

        try:
            chunks = self.app(environ, start_with_headers)
        except BaseException:
            policy.leave()
            raise
        return _Body(chunks, policy.leave) if policy.counts_requests else chunks


class RateLimitMiddleware(_Middleware):
    """Answers 429 beyond a limit, and 503 while this process has `max_in_flight` requests under way."""

    def __init__(
        self,
        app: WSGIApplication,
        where: Cache | RateLimiter,
        rules: AnyRules = None,
        *,
        max_in_flight: int | None = None,
        exempt: Iterable[str] = (),
        **options: Unpack[LimitOptions],
    ) -> None:
        super().__init__(app, RateLimitPolicy(where, rules, max_in_flight, exempt, options))


class WaitingRoomMiddleware(_Middleware):
    """Lets in those whom the room admits, and tells the others their place."""

    def __init__(
        self,
        app: WSGIApplication,
        room: WaitingRoom,
        *,
        secret: str | bytes,
        exempt: Iterable[str] = (),
        page: Callable[[Place], str] | None = None,
    ) -> None:
        super().__init__(app, WaitingRoomPolicy(room, secret, exempt, page))
