"""`WaitingRoom`: only so many visitors at a time, and the rest in the order of their coming."""

import weakref
from dataclasses import dataclass
from functools import partial

from cachelayer.backend import Store, run
from cachelayer.backend.traffic import ROOM_FLOW_MEMORY, SECOND, RoomTerms, Standing
from cachelayer.cache import Cache
from cachelayer.core.engine import Engine
from cachelayer.errors import BackendUnavailable, ConfigError
from cachelayer.runtime.runtimes import Runtime
from cachelayer.traffic.home import FORMAT, OnOutage, home_of, read_name, read_on_outage, spelled
from cachelayer.traffic.rules import read_rate
from cachelayer.units import Duration, to_count, to_positive, to_seconds

_NOBODY = "#"


@dataclass(frozen=True)
class Place:
    admitted: bool
    position: int | None
    """1 for the next in turn, 0 once admitted, and None if the queue has no room."""
    eta: float | None
    """A guess at the seconds left to wait."""


class WaitingRoom:
    """At most `capacity` visitors are inside, and with `rate`, such as "50/s", at most so many come in.

    One who is inside keeps the place for `session` after their last `enter`. One who waits must `enter`
    again within `patience`.
    """

    def __init__(
        self,
        cache: Cache,
        name: str,
        *,
        capacity: int,
        rate: str | None = None,
        session: Duration = "10m",
        patience: Duration = "2m",
        max_queued: int = 1_000_000,
        on_outage: OnOutage = "local",
    ) -> None:
        self._engine, self._home = engine, home = home_of(cache)
        self.name, self._on_outage = name, read_on_outage(on_outage)
        self.session, self.patience = to_seconds(session, "session"), to_seconds(patience, "patience")
        self._terms = RoomTerms(
            f"r{FORMAT}:" + read_name(name, "a room's name"),
            to_positive(capacity, "capacity"),
            *((0, 0) if rate is None else read_rate(rate)),
            round(self.patience * SECOND),
            to_count(max_queued, "max_queued"),
        )
        if not engine.shared.traffic(engine.blocking).rooms:
            scheme = engine.settings.address.scheme
            raise ConfigError(
                f"{scheme}:// can't keep a queue: use Redis, which on Memcached may be the bus="
            )
        tally = home.tally(
            engine, "waiting-room", name, "admitted", "waiting", "turned_away", "without_server"
        )
        tally.levels, self._counts = partial(_levels, weakref.ref(engine), self._terms), tally.counts
        self.aio = AsyncWaitingRoom(self)

    def enter(self, visitor: object) -> Place:
        """Join the queue, ask again, or stay inside for another session."""
        return run(self._enter(self._engine.blocking, visitor, self.session))

    def leave(self, visitor: object) -> None:
        """Give up a place, inside or in the queue."""
        run(self._visit(self._engine.blocking, visitor, 0))

    async def _enter(self, runtime: Runtime, visitor: object, hold: float) -> Place:
        standing = await self._visit(runtime, visitor, hold)
        position = standing.position
        self._counts["admitted" if position == 0 else "waiting" if position > 0 else "turned_away"] += 1
        return (
            Place(False, None, None) if position < 0 else Place(not position, position, self._eta(standing))
        )

    async def _visit(self, runtime: Runtime, visitor: object, hold: float) -> Standing:
        asked = self._terms, spelled(visitor), hold and max(1, round(hold * SECOND))
        try:
            async with self._engine.shared.session(runtime, replays=False) as store:
                return await _visit_on(store, *asked)  # type: ignore[arg-type]
        except BackendUnavailable:
            self._counts["without_server"] += 1
            if self._on_outage == "local":
                return await self._home.rooms.visit(*asked)  # type: ignore[arg-type]
            return Standing(0 if self._on_outage == "open" else -1, 0, 0, 0)

    def _eta(self, standing: Standing) -> float:
        """By how fast visitors have been leaving, or else would if each stayed one session."""
        terms = self._terms
        leaving = max(standing.departures * SECOND / ROOM_FLOW_MEMORY, terms.capacity / self.session)
        for_a_place = max(0, standing.position - max(0, terms.capacity - standing.active)) / leaving
        for_the_rate = terms.admissions and standing.position * terms.period / SECOND / terms.admissions
        return max(for_a_place, for_the_rate)


class AsyncWaitingRoom:
    """`WaitingRoom`'s methods, awaited."""

    def __init__(self, room: WaitingRoom) -> None:
        self._room = room

    async def enter(self, visitor: object) -> Place:
        return await self._room._enter(self._room._engine.asyncio, visitor, self._room.session)

    async def leave(self, visitor: object) -> None:
        await self._room._visit(self._room._engine.asyncio, visitor, 0)


async def _visit_on(store: Store, terms: RoomTerms, visitor: str, hold: int) -> Standing:
    assert store.traffic.rooms
    return await store.traffic.rooms.visit(terms, visitor, hold)


def _levels(engine: "weakref.ref[Engine]", terms: RoomTerms) -> dict[str, float]:
    if not (alive := engine()):
        return {}
    standing = alive.shared.ask(lambda store: _visit_on(store, terms, _NOBODY, 0))
    return {"inside": standing.active, "queued": standing.queued}
