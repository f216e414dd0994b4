"""Locks among the threads and tasks of one process."""

import threading
import time
from collections.abc import Callable

from cachelayer.backend import Message, Released
from cachelayer.backend.traffic import SECOND, Locks, Taken


class MemoryLocks(Locks):
    def __init__(self, clock: Callable[[], float], publish: Callable[[Message], None]) -> None:
        self._clock, self._publish, self._lock = clock, publish, threading.Lock()
        self._held: dict[bytes, tuple[bytes, float]] = {}
        self._token = 0

    async def acquire(self, name: bytes, owner: bytes, ttl: int) -> int | Taken:
        with self._lock:
            now = self._clock()
            if name in self._held and (left := self._held[name][1] - now) > 0:
                return Taken(left)
            self._held[name] = owner, now + ttl / SECOND
            self._token = max(self._token + 1, time.time_ns() // 1000)  # Above those of an earlier run, too.
            return self._token

    async def extend(self, name: bytes, owner: bytes, ttl: int) -> bool:
        with self._lock:
            holder, until = self._held.get(name, (None, 0))
            if holder != owner:
                return False
            if (is_held := (now := self._clock()) < until) and ttl:
                self._held[name] = owner, now + ttl / SECOND
                return True
            del self._held[name]
        self._publish(Released(name))
        return is_held
