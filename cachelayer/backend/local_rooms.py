"""Waiting rooms inside one process: the twin of room.lua."""

import threading
from bisect import bisect_left
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from heapq import heapify, heappop, heappush
from math import exp

from cachelayer.backend.traffic import (
    ROOM_FLOW_MEMORY,
    ROOM_WORK_PER_CALL,
    SECOND,
    Rooms,
    RoomStatus,
    RoomTerms,
)


class _Room:
    def __init__(self) -> None:
        self.queue: list[tuple[int, str]] = []
        self.waiting: OrderedDict[str, tuple[int, int]] = OrderedDict()
        """Each one's number in the queue and last poll, the longest silent first."""
        self.active: dict[str, int] = {}
        self.ends: list[tuple[int, str]] = []
        """A heap of `active`, with ends that have since been put off."""
        self.admissions: deque[int] = deque()
        self.numbers, self.departures, self.counted_at = 0, 0.0, 0

    def visit(self, terms: RoomTerms, visitor: str, hold: int, now: int) -> RoomStatus:
        left = self._expire(now)
        if not hold:
            left += self.active.pop(visitor, None) is not None
            self._dequeue(visitor)
        self.departures = self.departures * exp(min(0, self.counted_at - now) / ROOM_FLOW_MEMORY) + left
        self.counted_at = now
        if hold and visitor in self.waiting:
            self.waiting[visitor] = self.waiting.pop(visitor)[0], now
        is_swept = self._reclaim(now - terms.patience)
        if is_swept:
            self._call_in(terms, now)
        if hold and visitor not in self.waiting and visitor not in self.active:
            self.numbers += 1
            self.queue.append((self.numbers, visitor))
            self.waiting[visitor] = self.numbers, now
            if is_swept:
                self._call_in(terms, now)
            if len(self.queue) > terms.max_queued:
                self._dequeue(visitor)
        position = -1
        if hold and visitor in self.active:
            self._hold(visitor, max(now + hold, self.active[visitor]))
            position = 0
        elif visitor in self.waiting:
            position = self._index(visitor) + 1
        return RoomStatus(position, len(self.active), len(self.queue), self.departures)

    def _index(self, visitor: str) -> int:
        return bisect_left(self.queue, (self.waiting[visitor][0], visitor))

    def _dequeue(self, visitor: str) -> None:
        if visitor in self.waiting:
            del self.queue[self._index(visitor)], self.waiting[visitor]

    def _hold(self, visitor: str, until: int) -> None:
        self.active[visitor] = until
        heappush(self.ends, (until, visitor))
        if len(self.ends) > 2 * len(self.active) + 100:
            self.ends = [(end, each) for each, end in self.active.items()]
            heapify(self.ends)

    def _expire(self, now: int) -> int:
        before = len(self.active)
        while self.ends and self.ends[0][0] <= now:
            until, visitor = heappop(self.ends)
            if self.active.get(visitor) == until:
                del self.active[visitor]
        return before - len(self.active)

    def _reclaim(self, silent_since: int) -> bool:
        """False if more may be left."""
        for _ in range(ROOM_WORK_PER_CALL):
            if not self.waiting or self.waiting[visitor := next(iter(self.waiting))][1] > silent_since:
                return True
            self._dequeue(visitor)
        return False

    def _call_in(self, terms: RoomTerms, now: int) -> None:
        count = min(terms.capacity - len(self.active), len(self.queue), ROOM_WORK_PER_CALL)
        if terms.admissions:
            while self.admissions and self.admissions[0] <= now - terms.period:
                self.admissions.popleft()
            count = min(count, terms.admissions - len(self.admissions))
            self.admissions += [now] * count
        for _, visitor in self.queue[: max(count, 0)]:
            self._dequeue(visitor)
            self._hold(visitor, now + terms.patience)


class LocalRooms(Rooms):
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock, self._lock = clock, threading.Lock()
        self._rooms: defaultdict[str, _Room] = defaultdict(_Room)

    async def visit(self, room: RoomTerms, visitor: str, hold: int, now: int | None = None) -> RoomStatus:
        with self._lock:
            moment = int(self._clock() * SECOND) if now is None else now
            return self._rooms[room.name].visit(room, visitor, hold, moment)
