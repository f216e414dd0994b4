"""`max_concurrent`: which loads may run now, and a queue for the others.

A load that has a place may need another load to end: one that it calls, or one whose flight it has joined.
If that one is queued behind it, neither ends. So a load that is waited for goes first, and may use the
places of the loads that are only waiting.
"""

import asyncio
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from cachelayer.core.loads import Load, current_load
from cachelayer.core.runtime import Runtime, Signal
from cachelayer.errors import ConfigError, Overloaded
from cachelayer.units import to_count, to_positive

if TYPE_CHECKING:
    from cachelayer.core.flights import Flight

_DEFAULT_MAX_QUEUED = 100


@dataclass(frozen=True)
class Limit:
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
        self.parent, self.thread = current_load(), threading.get_ident()
        self.granted = Signal()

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
        self._queue: dict[Turn, None] = {}
        self._queued: Counter[Limit] = Counter()
        self._holders: defaultdict[Limit, set[Turn]] = defaultdict(set)

    def enter(self, turn: Turn, may_queue: bool) -> None:
        with self._lock:
            self._queue[turn] = None
            self._queued.update(turn.limits)
            self.dispatch()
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
            self.dispatch()

    def dispatch(self) -> None:
        """Start every queued load that can run. Call it too when a load begins to wait for another."""
        if not self._queue:
            return
        with self._lock:
            for holders in list(self._holders.values()):
                holders.difference_update([turn for turn in holders if turn.loop and turn.loop.is_closed()])
            for turn in list(self._queue):
                if (held_up := self._held_up_by([turn])) and self._may_borrow(turn, held_up):
                    self._grant(turn)
            for turn in list(self._queue):
                if not self._full(turn):
                    self._grant(turn)

    def _full(self, turn: Turn) -> list[Limit]:
        return [limit for limit in turn.limits if len(self._holders[limit]) >= limit.places]

    def _may_borrow(self, turn: Turn, held_up: set[Turn]) -> bool:
        for limit in self._full(turn):
            holders = self._holders[limit]
            if holders & held_up:
                if len(holders - self._held_up_by([*self._queue, *holders])) >= limit.places:
                    return False
            elif holders - self._held_up_by(self._queue):  # Else two limits may be waiting for each other.
                return False
        return True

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
            if turn.loop is None:  # A sync caller holds up the tasks of its thread's event loop.
                found.update(
                    holder
                    for holders in self._holders.values()
                    for holder in holders
                    if holder.loop and holder.thread == turn.thread
                )
        found.update(load.turn for load in seen if load.turn and load.turn.granted.is_set)
        return found

    def _grant(self, turn: Turn) -> None:
        self._dequeue(turn)
        for limit in turn.limits:
            self._holders[limit].add(turn)
        turn.granted.set()

    def _dequeue(self, turn: Turn) -> None:
        if turn in self._queue:
            del self._queue[turn]
            self._queued.subtract(turn.limits)


def _waiting_for(load: Turn | Load) -> list[Load]:
    joiners = [joiner for flight in load.flights for joiner in flight.joined_by]
    return [*joiners, load.parent] if load.parent else joiners
