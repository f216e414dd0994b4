"""Middleware for any ASGI app: FastAPI, Starlette or Django."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Unpack

from cachelayer.cache import Cache
from cachelayer.traffic import Place, RateLimiter, WaitingRoom
from cachelayer.web.http.adapter import Headers, RequestAdapter, ResponseParts
from cachelayer.web.http.clients import id_of
from cachelayer.web.http.responses import with_added
from cachelayer.web.http.scope import header_in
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
    """Answers 429 beyond a rate limit, and 503 when this process has too many requests under way.

    The functions among the options take the ASGI scope as `request`.

    Args:
        app: The ASGI app to protect.
        where: The cache that keeps the counts, or a `RateLimiter` with rules of its own.
        rules: A rate such as `"20/s"` or a rule, for each address. Or rules by whom they count: `"ip"`,
            `"user"`, `"api_key"`, `"route"`, or a name in `keys`.
        max_in_flight: The most requests that this process serves at once. It works without `rules` too.
        exempt: Paths that are left alone, with everything below them.

    Keyword Args:
        keys: For each rule's name, a function that returns whom the rule counts.
        cost: What a request costs: a number, or a function that returns one. The default is 1.
        plan: A function that returns the name of the request's plan, for rules that have plans.
        trusted_proxies: The addresses or networks whose `X-Forwarded-For` is believed, or `"unix"`.
        name: Limits with the same name share their quota.
        dry_run: Allow every request, and only count those that would be refused.
        on_outage: While the server is away, `"local"` limits in each process, `"open"` allows all requests,
            and `"closed"` refuses all.

    Raises:
        ConfigError: A rule or an option is invalid.
    """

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
    """Lets in the visitors whom a waiting room admits. The others get a 503 with their place in the queue.

    The app finds the visitor's id under `"cachelayer.visitor"` in the ASGI scope.

    Args:
        app: The ASGI app to protect.
        room: The waiting room.
        secret: Signs the visitors' cookies. It has at least 16 characters, and is the same in every process.
        exempt: Paths that are left alone, with everything below them.
        page: A function that returns the HTML of the waiting page for a `Place`.

    Raises:
        ConfigError: An argument is invalid, such as a secret that is too short.
    """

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
