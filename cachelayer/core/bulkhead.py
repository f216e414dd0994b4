"""The bulkhead behind `max_concurrent`: which loads may run now, and a queue for the others.

A load that has a permit may need another load to end: one that it calls, or one whose flight it has joined.
If that one is queued behind it, neither ends. So a load that is waited for goes first, and may use the
permits of the loads that are only waiting.
"""

import asyncio
import threading
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterable
from itertools import count

from cachelayer.core.policy import ConcurrencyLimit
from cachelayer.core.singleflight import Flight
from cachelayer.errors import Overloaded
from cachelayer.runtime.load_context import Load, current_load
from cachelayer.runtime.runtimes import Runtime, Signal


class Permit:
    """One load's permission to run. It is granted under all of its limits at once, or under none."""

    def __init__(
        self,
        bulkhead: "Bulkhead",
        limits: tuple[ConcurrencyLimit, ...],
        flights: Collection[Flight],
        loop: asyncio.AbstractEventLoop | None,
    ) -> None:
        self._bulkhead = bulkhead
        self.limits, self.flights, self.loop = limits, flights, loop
        self.parent, self.beneath_loop = current_load(), None if loop else asyncio._get_running_loop()
        self.granted, self.ticket = Signal(), 0

    def ask(self, may_queue: bool = True) -> bool:
        """Return whether the load may run. If not, it is in the queue, or `Overloaded` is raised."""
        if not self.granted.is_set:
            self._bulkhead.enter(self, may_queue)
        return self.granted.is_set

    async def wait(self, runtime: Runtime, load_timeout: float) -> None:
        """Half of the time is left for the load, which others may be waiting for."""
        await runtime.wait(self.granted, load_timeout / 2)
        if not self.granted.is_set:
            raise Overloaded(f"a load waited {load_timeout / 2:g} s for {self.limits[0].owner} to have room")

    def end(self) -> None:
        """Give the permit back, or leave the queue."""
        self._bulkhead.leave(self)


class Bulkhead:
    def __init__(self) -> None:
        self._lock = threading.RLock()  # The collector may end an abandoned load while this is held.
        self._queue: dict[Permit, Hashable] = {}
        self._lines: dict[Hashable, dict[Permit, None]] = {}
        """The queue again, by kind. Loads of a kind fare alike, so only the first of each is looked at."""
        self._tickets = count()
        self._queued: Counter[ConcurrencyLimit] = Counter()
        self._holders: defaultdict[ConcurrencyLimit, set[Permit]] = defaultdict(set)

    def enter(self, permit: Permit, may_queue: bool) -> None:
        with self._lock:
            permit.ticket = next(self._tickets)
            self._enqueue(permit)
            self._dispatch()
            if permit.granted.is_set or self._held_up_by([permit]):
                return
            for limit in self._full(permit):
                if self._queued[limit] > limit.max_queued or not may_queue:
                    self._dequeue(permit)
                    raise Overloaded(
                        f"{limit.owner} is running max_concurrent={limit.permits} loads, "
                        f"with max_queued={limit.max_queued} more waiting"
                    )

    def leave(self, permit: Permit) -> None:
        with self._lock:
            self._dequeue(permit)
            for limit in permit.limits:
                self._holders[limit].discard(permit)
            permit.granted = Signal()
            self._dispatch()

    def note_joiner(self, flight: Flight, joiner: Load) -> None:
        """A load begins to wait for another's flight."""
        with self._lock:
            flight.joined_by += (joiner,)
            for permit in [permit for permit in self._queue if flight in permit.flights]:
                self._dequeue(permit)
                self._enqueue(permit)
            self._dispatch()

    def _dispatch(self) -> None:
        """Start every queued load that can run."""
        if not self._queue:
            return
        for holders in list(self._holders.values()):
            holders.difference_update(
                [permit for permit in holders if permit.loop and permit.loop.is_closed()]
            )
        while permit := self._next():
            self._dequeue(permit)
            for limit in permit.limits:
                self._holders[limit].add(permit)
            permit.granted.set()

    def _next(self) -> Permit | None:
        firsts = sorted((next(iter(line)) for line in self._lines.values()), key=lambda permit: permit.ticket)
        needed = {permit: held_up for permit in firsts if (held_up := self._held_up_by([permit]))}
        for permit, held_up in needed.items():
            if all(self._may_borrow(limit, held_up) for limit in self._full(permit)):
                return permit
        return next((permit for permit in firsts if not self._full(permit)), None) or self._deadlocked(
            list(needed)
        )

    def _full(self, permit: Permit) -> list[ConcurrencyLimit]:
        return [limit for limit in permit.limits if len(self._holders[limit]) >= limit.permits]

    def _may_borrow(self, limit: ConcurrencyLimit, held_up: set[Permit]) -> bool:
        holders = self._holders[limit]
        return bool(holders & held_up) and len(holders - held_up - self._held_up_by(holders)) < limit.permits

    def _deadlocked(self, permits: list[Permit]) -> Permit | None:
        """One of those whose limit is full of loads that wait for them: two functions call each other."""
        while True:
            held_up = self._held_up_by(permits)
            stuck = [
                permit
                for permit in permits
                if any(self._holders[limit] <= held_up for limit in self._full(permit))
            ]
            if len(stuck) == len(permits):
                return stuck[0] if stuck else None
            permits = stuck

    def _held_up_by(self, permits: Iterable[Permit]) -> set[Permit]:
        """The loads with a permit that can't go on until one of these has run."""
        seen: set[Load] = set()
        found: set[Permit] = set()
        for permit in permits:
            waiting = _waiting_for(permit)
            while waiting:
                if (load := waiting.pop()) not in seen:
                    seen.add(load)
                    waiting += _waiting_for(load)
            if permit.beneath_loop:  # A sync caller holds up the tasks of its thread's event loop.
                found.update(
                    holder
                    for holders in self._holders.values()
                    for holder in holders
                    if holder.loop is permit.beneath_loop
                )
        held = [load.permit for load in seen if isinstance(load.permit, Permit)]
        found.update(permit for permit in held if permit.granted.is_set)
        return found

    def _enqueue(self, permit: Permit) -> None:
        is_joined = any(flight.joined_by for flight in permit.flights)
        self._queue[permit] = kind = (
            permit if is_joined else (permit.limits, permit.parent, permit.beneath_loop)
        )
        self._lines.setdefault(kind, {})[permit] = None
        self._queued.update(permit.limits)

    def _dequeue(self, permit: Permit) -> None:
        if kind := self._queue.pop(permit, None):
            del self._lines[kind][permit]
            if not self._lines[kind]:
                del self._lines[kind]
            self._queued.subtract(permit.limits)


def _waiting_for(load: Permit | Load) -> list[Load]:
    joiners = [joiner for flight in load.flights for joiner in flight.joined_by]
    return [*joiners, load.parent] if load.parent else joiners
