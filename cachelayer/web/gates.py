"""What middleware does before a request reaches the app, whether by ASGI or by WSGI."""

import hmac
import os
import re
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from math import ceil, inf
from typing import Any

from cachelayer.cache import Cache
from cachelayer.errors import ConfigError
from cachelayer.runtime.runtimes import Runtime
from cachelayer.serialization.keys import digest
from cachelayer.traffic import Place, RateLimiter, WaitingRoom
from cachelayer.traffic.limiter import retry_after_header
from cachelayer.traffic.state import engine_and_state, state_of
from cachelayer.units import to_positive
from cachelayer.web.limiting import AnyRules, RequestLimits, outcome, refusal
from cachelayer.web.rules import read_names
from cachelayer.web.visit import Reply

VISITOR = "cachelayer.visitor"
_LONGEST_PASS, _SHORTEST_POLL, _LONGEST_POLL = 60, 2, 30
_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<link rel="icon" href="data:,">
<title>{news}</title>
<body style="font: 1.1rem/1.5 system-ui, sans-serif; max-width: 32rem; margin: 15vh auto; padding: 1rem">
<h1>{news}</h1>
<p>The site is busy. {wait}Keep this page open: it will let you in by itself.</p>
"""


class Arrival(ABC):
    """A request that no framework has seen yet."""

    request: Any
    """The scope or the environment."""
    path: str
    is_secure: bool

    @abstractmethod
    def header(self, name: str) -> str | None: ...

    @abstractmethod
    def look_up(self, fact: str) -> object:
        """The peer's address."""

    @abstractmethod
    async def user_id(self) -> object: ...

    @abstractmethod
    def route(self) -> str: ...

    async def querying(self, work: Callable[[], Any]) -> Any:
        return work()


class Gate(ABC):
    counts_requests = False

    def __init__(self, where: object, exempt: Iterable[str]) -> None:
        self.engine = (
            where._engine if isinstance(where, RateLimiter | WaitingRoom) else engine_and_state(where)[0]
        )
        self._exempt = [path.rstrip("/") + "/" for path in read_names(exempt, "exempt")]
        if not all(path.startswith("/") for path in self._exempt):
            raise ConfigError("each path in exempt must start with /")

    def exempts(self, path: str) -> bool:
        return any(f"{path}/".startswith(each) for each in self._exempt) and "/../" not in f"{path}/"

    @abstractmethod
    async def admit(self, runtime: Runtime, arrival: Arrival) -> Reply | list[tuple[str, str]]:
        """The answer in the app's stead, or else the headers to add to its own."""

    def leave(self) -> None:  # noqa: B027
        """The response to an admitted request has ended."""


class LimitGate(Gate):
    def __init__(
        self,
        where: Cache | RateLimiter,
        rules: AnyRules,
        max_in_flight: int | None,
        exempt: Iterable[str],
        options: Mapping[str, Any],
    ) -> None:
        super().__init__(where, exempt)
        has_limits = rules is not None or isinstance(where, RateLimiter)
        if not has_limits and (options or max_in_flight is None):
            raise ConfigError("give rules, such as '20/s', or max_in_flight alone")
        self._limits = RequestLimits(where, rules, options) if has_limits else None
        self._limiter = self._limits and self._limits.limiter_for("middleware")
        self._lock, self._in_flight, self.counts_requests = threading.RLock(), 0, max_in_flight is not None
        self._places = inf if max_in_flight is None else to_positive(max_in_flight, "max_in_flight")
        if self.counts_requests:
            self._counts = (
                state_of(self.engine).counters(self.engine, "load-shedding", "middleware", "shed").counts
            )

    async def admit(self, runtime: Runtime, arrival: Arrival) -> Reply | list[tuple[str, str]]:
        """A full process charges nobody, and a client who is delayed or refused takes no place."""
        result: Reply | list[tuple[str, str]] = []
        if is_open := self._in_flight < self._places:
            if self._limits and self._limiter:
                result = outcome(
                    self._limiter, await self._limits.decide(runtime, self._limiter, arrival, {}, False)
                )
            if isinstance(result, Reply):
                return result
        with self._lock:
            if is_open and self._in_flight < self._places:
                self._in_flight += self.counts_requests
                return result
        self._counts["shed"] += 1
        return refusal(503, "The server is busy.", {"Retry-After": str(retry_after_header(1))})

    def leave(self) -> None:
        with self._lock:
            self._in_flight -= self.counts_requests


class RoomGate(Gate):
    """The cookie is "1.<visitor>.<end of the pass, or 0>.<signature>". A pass is short, and renewed."""

    def __init__(
        self,
        room: WaitingRoom,
        secret: str | bytes,
        exempt: Iterable[str],
        page: Callable[[Place], str] | None,
    ) -> None:
        if not isinstance(room, WaitingRoom):
            raise ConfigError(f"give a WaitingRoom, not {type(room).__name__}")
        if not (isinstance(secret, str | bytes) and len(secret) >= 16):
            raise ConfigError("secret must be text or bytes, at least 16 long, and the same in every process")
        if not (page is None or callable(page)):
            raise ConfigError("page must be a function that makes HTML of a Place")
        super().__init__(room, exempt)
        scope = digest((self.engine.settings.namespace, room.name), 4)
        self._room, self._page, self._cookie = room, page, f"cachelayer_room_{scope.decode()}"
        self._secret = hmac.digest(os.fsencode(secret), b"cachelayer room " + scope, "sha256")
        self._find = re.compile(
            rf"(?:^|[;,\s]){self._cookie}=1\.([0-9a-f]{{32}})\.([0-9]{{1,15}})\.([0-9a-f]{{32}})"
        ).search

    def _signature(self, visitor: str, until: object) -> str:
        return hmac.digest(self._secret, f"{visitor}.{until}".encode(), "sha256").hex()[:32]

    async def admit(self, runtime: Runtime, arrival: Arrival) -> Reply | list[tuple[str, str]]:
        room, now, found = self._room, time.time(), self._find(arrival.header("cookie") or "")
        if found and hmac.compare_digest(found[3], self._signature(found[1], found[2])):
            arrival.request[VISITOR] = visitor = found[1]
            if 1000 * now < int(found[2]):
                return []
            place = await room._enter(runtime, visitor, hold := room.session)
        else:
            arrival.request[VISITOR] = visitor = secrets.token_hex(16)
            # A client that keeps no cookies never comes back, and mustn't hold a place for long.
            is_browser = arrival.header("upgrade-insecure-requests") or arrival.header("sec-fetch-dest")
            hold = room.session if is_browser else min(room.session, room.patience)
            place = await room._enter(runtime, visitor, hold)
            if _has_left_its_cookie_behind(arrival):
                await room._visit(runtime, visitor, 0)
                return [] if place.admitted else self._waiting(place, arrival, {})
        until = int(1000 * (now + min(hold / 2, _LONGEST_PASS))) if place.admitted else 0
        cookie = f"{self._cookie}=1.{visitor}.{until}.{self._signature(visitor, until)}"
        # Payment pages return by a POST from their own site, which only SameSite=None lets the cookie join.
        reach = "SameSite=None; Secure" if arrival.is_secure else "SameSite=Lax"
        headers = {"Set-Cookie": f"{cookie}; Path=/; HttpOnly; {reach}"}
        return list(headers.items()) if place.admitted else self._waiting(place, arrival, headers)

    def _waiting(self, place: Place, arrival: Arrival, headers: dict[str, str]) -> Reply:
        wanted = (
            _LONGEST_POLL if place.eta is None else min(max(place.eta / 10, _SHORTEST_POLL), _LONGEST_POLL)
        )
        poll = max(1, int(min(wanted, self._room.patience / 4)))
        headers["Retry-After"] = str(poll)
        if "text/html" not in (arrival.header("accept") or ""):
            problem = (
                "The queue has no place for now." if place.position is None else "Ask again, with the cookie."
            )
            return refusal(503, problem, headers, position=place.position, eta=place.eta and ceil(place.eta))
        body = (self._page(place) if self._page else _default_page(place)).encode()
        headers |= {"Content-Type": "text/html; charset=utf-8", "Content-Length": str(len(body))}
        return Reply(503, [*headers.items(), ("Cache-Control", "no-store"), ("Refresh", str(poll))], body)


def _has_left_its_cookie_behind(arrival: Arrival) -> bool:
    """A browser does so for a manifest, for instance. A new cookie would replace the good one."""
    if arrival.header("sec-fetch-site") == "cross-site" and arrival.header("origin"):
        return True
    return arrival.header("sec-fetch-dest") not in (None, "document", "empty", "iframe")


def _default_page(place: Place) -> str:
    if place.position is None or place.eta is None:
        return _PAGE.format(news="The queue has no place for now", wait="")
    news = f"{place.position - 1:,} ahead of you" if place.position > 1 else "You are next"
    wait = "less than a minute" if place.eta < 60 else f"about {ceil(place.eta / 60):,} min"
    return _PAGE.format(news=news, wait=f"Your wait may be {wait}. ")
