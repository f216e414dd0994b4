"""The in-process twin of the Redis scripts, whose comments explain the rules."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakMethod

from cachetools import LRUCache

from cachelayer.backend import (
    PASS_SECONDS,
    Busy,
    Changes,
    Found,
    Granted,
    Message,
    Released,
    Slot,
    Store,
    Write,
    with_any_calls,
)
from cachelayer.backend.counters import wrap_int64
from cachelayer.backend.local_limits import LocalLimits
from cachelayer.backend.local_rooms import LocalRooms
from cachelayer.backend.traffic import Traffic
from cachelayer_memory.locks import MemoryLocks

_LOG_NAMES = 1000
_ITEM_BYTES = 420  # Measured: an item's share of the LRU's tables.


class _Value(NamedTuple):
    payload: bytes
    names: tuple[bytes, ...]
    tokens: tuple[int, ...]
    expires: float


class _Lease(NamedTuple):
    owner: bytes
    since: int
    expires: float
    deadline: float


def _weigh(item: Any) -> int:
    if isinstance(item, _Value):
        return 2 * _ITEM_BYTES + len(item.payload) + sum(map(len, item.names)) + 60 * len(item.names)
    return _ITEM_BYTES


class MemoryStore(Store):
    def __init__(self, max_bytes: int, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._lock = threading.RLock()
        # Tokens by name, values by (key, variant), and the ends of pass markers by (key, variant, None).
        self._items: LRUCache[Any, Any] = LRUCache(max(max_bytes, _ITEM_BYTES), _weigh)
        self._leases: dict[tuple[bytes, bytes], _Lease] = {}
        self._log: OrderedDict[bytes, int] = OrderedDict()
        self._counters: dict[bytes, int] = {}
        self._position = self._log_starts = 1
        self._listeners: list[WeakMethod[Callable[[Message], object]]] = []
        self.traffic = Traffic(LocalLimits(clock), LocalRooms(clock), MemoryLocks(clock, self._publish))

    def add_listener(self, listener: Callable[[Message], object]) -> None:
        with self._lock:
            self._listeners = [*(other for other in self._listeners if other()), WeakMethod(listener)]

    async def read(self, slot: Slot) -> Found | None:
        with self._lock:
            return self._find(slot)

    async def read_many(self, slots: Sequence[Slot]) -> list[Found | None]:
        with self._lock:
            return [self._find(slot) for slot in slots]

    async def claim(
        self, slot: Slot, owner: bytes, lease: float, timeout: float, look: bool
    ) -> Found | Granted | Busy:
        with self._lock:
            if look and (found := self._find(slot)):
                return found
            now, held = time.monotonic(), self._leases.get((slot.key, slot.variant))
            if now < self._items.get((slot.key, slot.variant, None), 0):
                return Granted(self._position)
            if (
                held
                and now < held.expires
                and held.owner.partition(b".")[0] != owner.partition(b".")[0]
                and not any(self._log.get(name, 0) > held.since for name in slot.names)
            ):
                return Busy(held.expires - now, held.deadline - now)
            if lease:
                self._leases[slot.key, slot.variant] = _Lease(
                    owner, self._position, now + lease, now + timeout
                )
            return Granted(self._position)

    async def renew(self, leases: Sequence[tuple[Slot, bytes, float]]) -> None:
        with self._lock:
            for slot, owner, seconds in leases:
                held = self._leases.get((slot.key, slot.variant))
                if seconds == 0:
                    self._release(slot, owner)
                elif held and held.owner == owner:
                    self._leases[slot.key, slot.variant] = held._replace(expires=time.monotonic() + seconds)

    async def fill_many(self, writes: Sequence[tuple[Write, bytes]]) -> list[int | None]:
        return [self._fill(write, owner) for write, owner in writes]

    def _fill(self, write: Write, owner: bytes) -> int | None:
        with self._lock:
            slot, sound = write.slot, self._is_sound(write)
            self._items.pop((slot.key, slot.variant, None), None)
            if sound:
                self._leases.pop((slot.key, slot.variant), None)
                if not self._store(write):
                    self._items[slot.key, slot.variant, None] = time.monotonic() + PASS_SECONDS
            self._release(slot, owner)
            return self._position if sound else None

    async def replace(self, writes: Sequence[Write], fence: bytes) -> list[tuple[int, bool]]:
        answers = []
        with self._lock:
            for write in writes:
                sound = fence not in self._log and self._is_sound(write)
                if fence not in self._log:
                    self._invalidate([write.slot.key])
                if sound:
                    self._store(write)
                answers.append((self._position, sound))
        return answers

    async def swap(self, write: Write, old: bytes | None) -> int | None:
        with self._lock:
            found = self._find(write.slot)
            if (found and found.payload) != old:
                return None
            self._invalidate([write.slot.key])
            self._store(replace(write, ttl=write.ttl or (found.ttl if found else 0)))
            return self._position

    async def invalidate(self, names: Sequence[bytes], confirm: bool) -> int:
        with self._lock:
            self._invalidate(names)
            return self._position

    async def position(self) -> int:
        return self._position

    async def changes_since(self, since: int) -> Changes:
        with self._lock:
            if since < self._log_starts:
                return Changes(since, self._position, None)
            return Changes(since, self._position, {name: at for name, at in self._log.items() if at > since})

    async def add_to_counter(self, name: bytes, shards: int, amount: int) -> None:
        with self._lock:
            self._counters[name] = wrap_int64(self._counters.get(name, 0) + amount)

    async def counter_value(self, name: bytes) -> int:
        return self._counters.get(name, 0)

    async def reset_counter(self, name: bytes) -> None:
        with self._lock:
            self._counters.pop(name, None)

    def close(self) -> None:
        """There is no connection to drop."""

    def _find(self, slot: Slot) -> Found | None:
        value = self._items.get((slot.key, slot.variant))
        if value is None:
            return None
        ttl = value.expires - self._clock()
        if ttl > 0 and value.tokens == tuple(map(self._items.get, value.names)):
            return Found(value.payload, value.names, ttl)
        del self._items[slot.key, slot.variant]
        return None

    def _is_sound(self, write: Write) -> bool:
        since = write.since
        if since is None or since == self._position:
            return True
        covered = self._log_starts <= since
        if since < self._position and all(
            self._items.get(name, since + 1) <= since or (covered and self._log.get(name, 0) <= since)
            for name in write.slot.names
        ):
            return True
        if not covered:
            self._tokens(write.slot.names)
        return False

    def _tokens(self, names: Sequence[bytes]) -> tuple[int, ...]:
        return tuple([self._items.setdefault(name, self._position) for name in names])

    def _store(self, write: Write) -> bool:
        if write.payload is None:
            return False
        slot = write.slot
        value = _Value(write.payload, slot.names, self._tokens(slot.names), self._clock() + write.ttl)
        if _weigh(value) > self._items.maxsize:
            write.refusal = "too-large"
            return False
        self._items[slot.key, slot.variant] = value
        return True

    def _release(self, slot: Slot, owner: bytes) -> None:
        held = self._leases.get((slot.key, slot.variant))
        if held and held.owner == owner:
            del self._leases[slot.key, slot.variant]
        if len(self._listeners) > 1:
            self._publish(Released(slot.key))

    def _invalidate(self, names: Sequence[bytes]) -> None:
        self._position += 1
        for name in with_any_calls(names):
            self._items.pop(name, None)
            self._items.pop((name, b""), None)
            self._log[name] = self._position
            self._log.move_to_end(name)
        while len(self._log) > _LOG_NAMES:
            _, self._log_starts = self._log.popitem(last=False)
        self._publish(Changes(self._position - 1, self._position, dict.fromkeys(names, self._position)))

    def _publish(self, message: Message) -> None:
        for reference in self._listeners:
            if listener := reference():
                listener(message)
