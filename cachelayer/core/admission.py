"""`max_concurrent`: which loads may run now, and a queue for the others.

A load that has a place may need another load to end: one that it calls, or one whose flight it has joined.
If that one is queued behind it, neither ends. So a load that is waited for goes first, and may use the
places of the loads that are only waiting.
"""

import asyncio
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from cachelayer.core.loads import Load, current_load
from cachelayer.core.runtime import Runtime, Signal
from cachelayer.errors import ConfigError, Overloaded
from cachelayer.units import to_count, to_positive

if TYPE_CHECKING:
    from cachelayer.core.flights import Flight

_DEFAULT_MAX_QUEUED = 100


class Limit(NamedTuple):
    owner: str
    places: int
    max_queued: int


def make_limit(owner: str, max_concurrent: object, max_queued: object) -> Limit | None:
    if max_concurrent is None:
        if max_queued is not None:
            raise ConfigError("max_queued needs max_concurrent: without it no load is queued")
        return None
    queued = _DEFAULT_MAX_QUEUED if max_queued is None else to_count(max_queued, "max_queued")
    return Limit(owner, to_positive(max_concurrent, "max_concurrent"), queued)


class Turn:
    """One load's place under each of its limits. It takes all of them at once, or none."""

    def __init__(
        self,
        admission: "Admission",
        limits: tuple[Limit, ...],
        flights: Collection["Flight"],
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self._admission = admission
        self.limits, self.flights, self.loop = limits, flights, loop
        self.parent, self.beneath_loop = current_load(), None if loop else asyncio._get_running_loop()
        self.granted, self.ticket = Signal(), 0

    def ask(self, may_queue: bool = True) -> bool:
        """Return whether the load may run. If not, it is in the queue, or `Overloaded` is raised."""
        if not self.granted.is_set:
            self._admission.enter(self, may_queue)
        return self.granted.is_set

    async def wait(self, runtime: Runtime, load_timeout: float) -> None:
        """Half of the time is left for the load, which others may be waiting for."""
        await runtime.wait(self.granted, load_timeout / 2)
        if not self.granted.is_set:
            raise Overloaded(f"a load waited {load_timeout / 2:g} s for {self.limits[0].owner} to have room")

    def end(self) -> None:
        """Give up the place, or the wait for one."""
        self._admission.leave(self)


class Admission:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # The collector may end an abandoned load while this is held.
        self._queue: dict[Turn, Hashable] = {}
        self._lines: dict[Hashable, dict[Turn, None]] = {}
        """The queue again, by kind. Loads of a kind fare alike, so only the first of each is looked at."""
        self._tickets = count()
        self._queued: Counter[Limit] = Counter()
        self._holders: defaultdict[Limit, set[Turn]] = defaultdict(set)

    def enter(self, turn: Turn, may_queue: bool) -> None:
        with self._lock:
            turn.ticket = next(self._tickets)
            self._enqueue(turn)
            self._dispatch()
            if turn.granted.is_set or self._held_up_by([turn]):
                return
            for limit in self._full(turn):
                if self._queued[limit] > limit.max_queued or not may_queue:
                    self._dequeue(turn)
                    raise Overloaded(
                        f"{limit.owner} is running max_concurrent={limit.places} loads, "
                        f"with max_queued={limit.max_queued} more waiting"
                    )

    def leave(self, turn: Turn) -> None:
        with self._lock:
            self._dequeue(turn)
            for limit in turn.limits:
                self._holders[limit].discard(turn)
            turn.granted = Signal()
            self._dispatch()

    def note_joiner(self, flight: "Flight", joiner: Load) -> None:
        """A load begins to wait for another's flight."""
        with self._lock:
            flight.joined_by += (joiner,)
            for turn in [turn for turn in self._queue if flight in turn.flights]:
                self._dequeue(turn)
                self._enqueue(turn)
            self._dispatch()

    def _dispatch(self) -> None:
        """Start every queued load that can run."""
        if not self._queue:
            return
        for holders in list(self._holders.values()):
            holders.difference_update([turn for turn in holders if turn.loop and turn.loop.is_closed()])
        while turn := self._next():
            self._dequeue(turn)
            for limit in turn.limits:
                self._holders[limit].add(turn)
            turn.granted.set()

    def _next(self) -> Turn | None:
        firsts = sorted((next(iter(line)) for line in self._lines.values()), key=lambda turn: turn.ticket)
        needed = {turn: held_up for turn in firsts if (held_up := self._held_up_by([turn]))}
        for turn, held_up in needed.items():
            if all(self._may_borrow(limit, held_up) for limit in self._full(turn)):
                return turn
        return next((turn for turn in firsts if not self._full(turn)), None) or self._deadlocked(list(needed))

    def _full(self, turn: Turn) -> list[Limit]:
        return [limit for limit in turn.limits if len(self._holders[limit]) >= limit.places]

    def _may_borrow(self, limit: Limit, held_up: set[Turn]) -> bool:
        holders = self._holders[limit]
        return bool(holders & held_up) and len(holders - held_up - self._held_up_by(holders)) < limit.places

    def _deadlocked(self, turns: list[Turn]) -> Turn | None:
        """One of those whose limit is full of loads that wait for them: two functions call each other."""
        while True:
            held_up = self._held_up_by(turns)
            stuck = [
                turn for turn in turns if any(self._holders[limit] <= held_up for limit in self._full(turn))
            ]
            if len(stuck) == len(turns):
                return stuck[0] if stuck else None
            turns = stuck

    def _held_up_by(self, turns: Iterable[Turn]) -> set[Turn]:
        """The loads with a place that can't go on until one of these has run."""
        seen: set[Load] = set()
        found: set[Turn] = set()
        for turn in turns:
            waiting = _waiting_for(turn)
            while waiting:
                if (load := waiting.pop()) not in seen:
                    seen.add(load)
                    waiting += _waiting_for(load)
            if turn.beneath_loop:  # A sync caller holds up the tasks of its thread's event loop.
                found.update(
                    holder
                    for holders in self._holders.values()
                    for holder in holders
                    if holder.loop is turn.beneath_loop
                )
        found.update(load.turn for load in seen if load.turn and load.turn.granted.is_set)
        return found

    def _enqueue(self, turn: Turn) -> None:
        is_joined = any(flight.joined_by for flight in turn.flights)
        self._queue[turn] = kind = turn if is_joined else (turn.limits, turn.parent, turn.beneath_loop)
        self._lines.setdefault(kind, {})[turn] = None
        self._queued.update(turn.limits)

    def _dequeue(self, turn: Turn) -> None:
        if kind := self._queue.pop(turn, None):
            del self._lines[kind][turn]
            if not self._lines[kind]:
                del self._lines[kind]
            self._queued.subtract(turn.limits)


def _waiting_for(load: Turn | Load) -> list[Load]:
    joiners = [joiner for flight in load.flights for joiner in flight.joined_by]
    return [*joiners, load.parent] if load.parent else joiners
