"""Fair queueing for the bulkhead: whose load runs next, and whose is refused.

Addresses share the queue. An address's part is shared again among those who seem to be behind it. That
separates the people behind a proxy, and a client that lies about who it is can only divide its own part.
"""

from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import count
from typing import Generic, NamedTuple, TypeVar

from cachetools import TTLCache

T = TypeVar("T", bound=Hashable)

HEAVY = 16
"""Lighter clients go first. From this many queued loads on, clients take turns, so that none starves."""
CRAWLERS_TURN = 20
"""A crawler goes next after this many others have passed it. Search engines drop pages they can't get."""
_MAX_CLIENTS, _FORGET_AFTER = 4096, 60.0
_PAUSE_PER_REFUSAL, _LONGEST_PAUSE = 0.01, 1.0


class Client(NamedTuple):
    address: str
    identity: int = 0
    """What tells it from others at its address. It isn't verified."""
    is_crawler: bool = False
    threads: int = 0
    """The size of the server's thread pool, if the client holds one of those threads while it waits."""
    backlog: int = 0
    """How many requests were waiting for one of those threads."""


PROGRAM = Client("")
"""Stands for every load that isn't a visitor's page. Being one client, these keep their order."""

identify: ContextVar[Callable[[], Client]] = ContextVar("cachelayer_client", default=lambda: PROGRAM)
"""A function, so that nobody is identified unless a limit applies."""


@dataclass(slots=True)
class _Usage:
    asked: int = 0
    """How many loads had to wait or were refused, since the last long pause."""
    queued: int = 0
    refused: int = 0
    last_turn: int = 0


class _Share(NamedTuple):
    client: Client
    address: _Usage
    own: _Usage


class FairShares(Generic[T]):
    """The accounts of the clients that have loads in a queue. Its owner does the locking."""

    def __init__(self) -> None:
        self._usage: TTLCache[Hashable, _Usage] = TTLCache(_MAX_CLIENTS, _FORGET_AFTER)
        self._shares: dict[T, _Share] = {}
        self._turns = count(1)
        self._crawlers = self._crawlers_passed = 0
        self.visitors = 0
        """How many of the loads are not the program's."""

    def add(self, load: T, client: Client) -> None:
        self.remove(load)
        address, own = (self._usage.get(key) or _Usage() for key in _keys(client))
        self._usage.update(zip(_keys(client), (address, own), strict=True))  # Also puts off forgetting them.
        address.asked += 1
        own.asked += 1
        self._shares[load] = share = _Share(client, address, own)
        self._count(share, 1)

    def remove(self, load: T) -> None:
        if share := self._shares.pop(load, None):
            self._count(share, -1)

    def note_turn(self, load: T) -> None:
        if share := self._shares.get(load):
            share.address.last_turn = share.own.last_turn = next(self._turns)
            is_passing = self._crawlers and not share.client.is_crawler
            self._crawlers_passed = self._crawlers_passed + 1 if is_passing else 0

    def note_refusal(self, load: T) -> float:
        """Return how long to hold the answer back. It grows with each refusal at the load's address."""
        if not (share := self._shares.get(load)) or share.client is PROGRAM:
            return 0
        share.address.refused += 1
        return min(_PAUSE_PER_REFUSAL * (share.address.refused - 1), _LONGEST_PAUSE)

    def lightest(self, clients: Iterable[Client]) -> Client:
        def weight(client: Client) -> tuple[int, ...]:
            usages = map(self._usage.get, _keys(client))
            return client.is_crawler, *(usage.asked if usage else 0 for usage in usages)

        return min(clients, key=weight)

    def rank(self, load: T) -> tuple[int, ...]:
        """The load with the lowest runs next."""
        if not (share := self._shares.get(load)):
            return ()
        client, address, own = share
        return (
            client.is_crawler != (self._crawlers_passed >= CRAWLERS_TURN),
            min(address.asked, HEAVY),
            address.last_turn,
            min(own.asked, HEAVY),
            own.last_turn,
        )

    def weight(self, load: T) -> tuple[int, ...]:
        """The load with the highest is refused. A heavy client can't push out the last crawler."""
        if not (share := self._shares.get(load)):
            return ()
        client, address, own = share
        return (
            client.is_crawler and self._crawlers > 1,
            address.asked >= HEAVY and address.queued > 1,
            client.is_crawler,
            address.queued,
            address.asked,
            own.queued,
            own.asked,
        )

    def is_crawling(self, load: T, client: Client) -> bool:
        """Whether the load's client says that it is a crawler, or acts like one."""
        if client.is_crawler or client is PROGRAM:
            return client.is_crawler
        share = self._shares.get(load)
        own = share.own if share else self._usage.get(_keys(client)[1])
        return own is not None and own.asked >= HEAVY

    def _count(self, share: _Share, change: int) -> None:
        share.address.queued += change
        share.own.queued += change
        self._crawlers += change * share.client.is_crawler
        self.visitors += change * (share.client is not PROGRAM)


def _keys(client: Client) -> tuple[Hashable, Hashable]:
    return (client.address, client.is_crawler), (client.address, client.is_crawler, client.identity)
