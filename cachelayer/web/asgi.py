"""Middleware for any ASGI app: FastAPI, Starlette or Django."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Unpack

from cachelayer.cache import Cache
from cachelayer.traffic import Place, RateLimiter, WaitingRoom
from cachelayer.web.http.adapter import Headers, RequestAdapter, ResponseParts
from cachelayer.web.http.responses import with_added
from cachelayer.web.http.scope import header_in
from cachelayer.web.middleware.clients import id_of
from cachelayer.web.middleware.limits import AnyRules, LimitOptions
from cachelayer.web.middleware.policy import MiddlewarePolicy
from cachelayer.web.middleware.rate_limit import RateLimitPolicy
from cachelayer.web.middleware.routes import route_of
from cachelayer.web.middleware.waiting_room import WaitingRoomPolicy

__all__ = ["RateLimitMiddleware", "WaitingRoomMiddleware"]

App = Callable[[Any, Any, Any], Awaitable[None]]


class _Adapter(RequestAdapter):
    def __init__(self, scope: Any, app: App) -> None:
        self.request, self._app, self.is_secure = scope, app, scope.get("scheme") in ("https", "wss")
        self.path = scope["path"].removeprefix(scope.get("root_path", ""))

    def header(self, name: str) -> str | None:
        return header_in(self.request["headers"], name)

    def peer_address(self) -> object:
        return (self.request.get("client") or [None])[0]

    async def user_id(self) -> object:
        return id_of(self.request.get("user"))

    def route(self) -> str:
        return route_of(self._app, self.path, self.request)


class _Middleware:
    def __init__(self, app: App, policy: MiddlewarePolicy) -> None:
        self.app, self._policy = app, policy

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        policy = self._policy
        if scope["type"] == "lifespan" or policy.exempts((adapter := _Adapter(scope, self.app)).path):
            return await self.app(scope, receive, send)
        result = await policy.admit(policy.engine.asyncio, adapter)
        if scope["type"] == "websocket":  # Only its opening counts.
            if isinstance(result, ResponseParts):
                return await send({"type": "websocket.close", "code": 1013})  # type: ignore[no-any-return]
            policy.leave()
            return await self.app(scope, receive, send)
        if isinstance(result, ResponseParts):
            await send(
                {"type": "http.response.start", "status": result.status, "headers": _encoded(result.headers)}
            )
            return await send({"type": "http.response.body", "body": result.body})  # type: ignore[no-any-return]

        async def send_with_headers(message: Any) -> None:
            if message["type"] == "http.response.start":
                own = [
                    (name.decode("latin-1"), value.decode("latin-1"))
                    for name, value in message.get("headers", ())
                ]
                message = {**message, "headers": _encoded(with_added(own, result))}
            await send(message)

        try:
            await self.app(scope, receive, send_with_headers if result else send)
        finally:
            policy.leave()


class RateLimitMiddleware(_Middleware):
    """Answers 429 beyond a limit, and 503 while this process has `max_in_flight` requests under way."""

    def __init__(
        self,
        app: App,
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
        app: App,
        room: WaitingRoom,
        *,
        secret: str | bytes,
        exempt: Iterable[str] = (),
        page: Callable[[Place], str] | None = None,
    ) -> None:
        super().__init__(app, WaitingRoomPolicy(room, secret, exempt, page))


def _encoded(headers: Headers) -> list[tuple[bytes, bytes]]:
    return [(name.lower().encode("latin-1"), value.encode("latin-1")) for name, value in headers]
