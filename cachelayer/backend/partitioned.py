"""A store for servers that spread keys over partitions, and can't change two of them in one step.

Each partition has its own token for a name, so a read asks one node and no node is asked by every read.
One log orders invalidations for all. As nothing is atomic across them, order does the work:

- A fill takes its tokens, then checks the log, then writes. An invalidation that the check misses deletes
  those tokens afterwards.
- An invalidation deletes the tokens and appends to the log, and then does both again. After the first
  round, no new load can build on an old entry. The second round undoes the loads that began before that.

Expiry times and leases use the clients' wall clocks, since these servers report no exact time.
"""

import random
import re
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from cachelayer.backend import (
    EVERYTHING,
    FENCE,
    PASS_SECONDS,
    Busy,
    Changes,
    Found,
    Granted,
    Log,
    Slot,
    Store,
    Write,
    is_plain_key,
)
from cachelayer.errors import BackendUnavailable

TOKEN_BYTES = 16
"""A token is the first so many bytes of its value."""
_NAMES = re.compile(rb"([!-~]{1,160} ){1,4000}[!-~]{1,160}\n")
_POLL = 0.02
_SECOND_CHANCES = 1000


class Partitions(ABC):
    """Plain keys in numbered partitions. An operation on a node that is out of reach raises `Refused`."""

    count: int

    @abstractmethod
    def place(self, key: bytes) -> int: ...

    @abstractmethod
    def spread(self, key: bytes, copies: int) -> Sequence[int]:
        """Up to so many partitions, each on another node, starting with the key's own."""

    @abstractmethod
    async def get(self, partition: int, keys: Sequence[bytes]) -> list[bytes | None]:
        """Reads the keys in their order."""

    @abstractmethod
    async def get_many(self, keys: Mapping[int, Sequence[bytes]]) -> dict[int, list[bytes | None]]:
        """`get` in one round trip for each node, leaving out the partitions that fail."""

    @abstractmethod
    async def tokens(self, partition: int, keys: Sequence[bytes], ttl: float) -> list[bytes]:
        """Make the missing tokens, each like none before it, and have all of them live for `ttl` at least."""

    @abstractmethod
    async def put(self, partition: int, key: bytes, value: bytes, ttl: float) -> bool:
        """False if the value is too large."""

    @abstractmethod
    async def swap(self, partition: int, key: bytes, old: bytes | None, new: bytes, ttl: float) -> bool:
        """Write a key only if it still holds `old`."""

    @abstractmethod
    async def delete(self, keys: Mapping[int, Sequence[bytes]]) -> None: ...

    @abstractmethod
    async def add(self, partition: int, key: bytes, amount: int) -> None:
        """Add to a number that never expires. It may wrap around at 2**64."""

    @abstractmethod
    async def tend(self) -> bool:
        """Look after the nodes, on each heartbeat. True if one had to be emptied of its entries."""

    @abstractmethod
    def close(self) -> None: ...

    def get_entry(self, partition: int, keys: Sequence[bytes]) -> Awaitable[list[bytes | None]]:
        """`get`, for a read that a replica may answer."""
        return self.get(partition, keys)

    def holders(self, name: bytes) -> Sequence[int]:
        """The partitions that can have a token for the name."""
        return [self.place(name)] if is_plain_key(name) else range(self.count)

    async def settle(self, names: Sequence[bytes]) -> None:  # noqa: B027
        """End an invalidation, for partitions whose `delete` skips nodes. May raise `PartlyDelivered`."""


class PartitionedStore(Store):
    """Keys: t:<name> a token, v:<variant>:<key> an entry, l:<variant>:<key> a lease, n:<name> a counter."""

    def __init__(self, partitions: Partitions, log: Log, fences: dict[bytes, None]) -> None:
        """All the stores of one backend share `fences`."""
        self._partitions, self._log, self._fences = partitions, log, fences
        self._seen_tokens: dict[bytes, tuple[tuple[bytes, ...], list[bytes]]] = {}

    async def read(self, slot: Slot) -> Found | None:
        if slot.shards > 1:
            return await self._read_a_copy(slot)
        partition = self._partitions.place(slot.key)
        values = await self._partitions.get_entry(partition, _read_keys(slot))
        return _judge(slot.names, values[0], values[1:]) or await self._check_others(partition, slot, values)

    async def read_many(self, slots: Sequence[Slot]) -> list[Found | None]:
        partitions = self._partitions
        places = [
            random.choice(partitions.spread(s.key, s.shards)) if s.shards > 1 else partitions.place(s.key)
            for s in slots
        ]
        fetched = await self._gather(places, list(map(_read_keys, slots)))
        answers = [
            _judge(slot.names, values[0], values[1:]) if values else None
            for slot, values in zip(slots, fetched, strict=True)
        ]
        # Entries with names that their reader didn't know need one more trip.
        names = [
            _other_names(slot, values[0]) if values and not found else ()
            for slot, values, found in zip(slots, fetched, answers, strict=True)
        ]
        if any(names):
            for index, tokens in enumerate(await self._gather(places, list(map(_token_keys, names)))):
                if tokens:
                    answers[index] = _judge(names[index], fetched[index][0], tokens)
        for index, slot in enumerate(slots):
            if slot.shards > 1 and not answers[index]:
                with suppress(BackendUnavailable):
                    answers[index] = await self._read_a_copy(slot, places[index])
        return answers

    async def _gather(self, places: list[int], keys: list[list[bytes]]) -> list[list[bytes | None]]:
        """Fetch each list of keys from its partition. Those of a partition that fails come back empty."""
        wanted: dict[int, dict[bytes, None]] = defaultdict(dict)
        for place, some in zip(places, keys, strict=True):
            if some:
                wanted[place].update(dict.fromkeys(some))
        replies = await self._partitions.get_many({place: list(some) for place, some in wanted.items()})
        values = {place: dict(zip(wanted[place], reply, strict=True)) for place, reply in replies.items()}
        return [
            [*map(values[p].get, some)] if p in values else [] for p, some in zip(places, keys, strict=True)
        ]

    async def _check_others(self, partition: int, slot: Slot, values: list[bytes | None]) -> Found | None:
        names = _other_names(slot, values[0])
        return (
            _judge(names, values[0], await self._partitions.get(partition, _token_keys(names)))
            if names
            else None
        )

    async def _read_at(self, partition: int, slot: Slot) -> Found | None:
        values = await self._partitions.get(partition, _read_keys(slot))
        return _judge(slot.names, values[0], values[1:]) or await self._check_others(partition, slot, values)

    async def _read_a_copy(self, slot: Slot, chosen: int | None = None) -> Found | None:
        """A fill writes only the first copy. Readers make the others from it, as they find them missing."""
        first, *_ = places = self._partitions.spread(slot.key, slot.shards)
        chosen = random.choice(places) if chosen is None else chosen
        if chosen == first:
            return await self._read_at(first, slot)
        try:
            if (found := await self._read_at(chosen, slot)) and not slot.is_due(found):
                return found
            if not (found := await self._read_at(first, slot)) or slot.is_due(found):
                return found
            tokens = await self._tokens(chosen, found.names, found.ttl)
            # Still valid once the tokens exist, so any invalidation will yet delete them.
            again = await self._read_at(first, slot)
            if again and again.names == found.names:
                copy = Write(
                    Slot(slot.key, slot.variant, again.names, 1), bytes(again.payload), again.ttl, None
                )
                await self._put(chosen, copy, tokens)
            return again
        except BackendUnavailable:
            return await self._read_at(first, slot)

    async def claim(
        self, slot: Slot, owner: bytes, lease: float, timeout: float, look: bool
    ) -> Found | Granted | Busy:
        """A lease is "<owner> <since> <expiry> <deadline>".

        One that ends leaves a note in its place, so that a claimant who looked before the fill fails to swap.
        """
        partitions, partition, key = self._partitions, self._partitions.place(slot.key), _lease_key(slot)
        while True:
            held, *values = await partitions.get(partition, [key, *_read_keys(slot)])
            found = _judge(slot.names, values[0], values[1:])
            if look and (found := found or await self._check_others(partition, slot, values)):
                return found
            holder, since, expiry, deadline = _parse_lease(held)
            now = time.time()
            if now < expiry and holder == b"pass":
                return Granted(await self._log.position())
            if (
                now < expiry
                and holder.partition(b".")[0] != owner.partition(b".")[0]
                and not await self._log.invalidated_since(since, slot.names)
            ):
                return Busy(min(_POLL, expiry - now), deadline - now)
            since = await self._log.position()
            if not lease or await partitions.swap(
                partition, key, held, _lease(owner, since, now + lease, now + timeout), lease
            ):
                return Granted(since)

    async def renew(self, leases: Sequence[tuple[Slot, bytes, float]]) -> None:
        for slot, owner, life in leases:
            try:
                await self._renew(slot, owner, life)
            except BackendUnavailable:  # One node's trouble mustn't cost the leases on the others.
                continue

    async def _renew(self, slot: Slot, owner: bytes, life: float) -> None:
        partition, key = self._partitions.place(slot.key), _lease_key(slot)
        (held,) = await self._partitions.get(partition, [key])
        holder, since, _, deadline = _parse_lease(held)
        if holder == owner:
            renewed = _lease(owner, since, time.time() + life if life else 0, deadline)
            await self._partitions.swap(partition, key, held, renewed, life or PASS_SECONDS)

    async def fill(self, write: Write, owner: bytes) -> int | None:
        slot, partition = write.slot, self._partitions.place(write.slot.key)
        assert write.since is not None
        tokens = await self._tokens(partition, slot.names, write.ttl)
        invalidated = await self._log.invalidated_since(write.since, slot.names)
        if invalidated is None and self._seen_tokens.pop(slot.key, None) != (slot.names, tokens):
            # The log overflowed during the load. If these tokens last through the next, that is proof too.
            invalidated = True
            if len(self._seen_tokens) >= _SECOND_CHANCES:
                self._seen_tokens.clear()
            self._seen_tokens[slot.key] = slot.names, await self._tokens(partition, slot.names, 3600)
        if invalidated:
            await self._renew(slot, owner, 0)
            return None
        stored = await self._put(partition, write, tokens)
        note = _lease(owner, 0, 0, 0) if stored else _lease(b"pass", 0, time.time() + PASS_SECONDS, 0)
        await self._partitions.put(partition, _lease_key(slot), note, PASS_SECONDS)
        return write.since

    async def replace(self, writes: Sequence[Write], fence: bytes) -> list[tuple[int, bool]]:
        keys, log = [write.slot.key for write in writes], self._log
        conditional = [write for write in writes if write.since is not None]
        before = await log.position() if conditional else 0
        void = {
            id(w) for w in conditional if await log.invalidated_since(w.since or 0, w.slot.names) is not False
        }
        await self._delete_tokens(keys)
        first = await log.invalidate(keys, False)
        await self._delete_tokens(keys)
        for write in writes:
            try:
                partition = self._partitions.place(write.slot.key)
                tokens = await self._tokens(partition, write.slot.names, write.ttl)
                # The log can't tell another's invalidation of the key from ours, so any at all is a doubt.
                if write.since is not None and (
                    first != before + 1 or await log.invalidated_since(first, write.slot.names) is not False
                ):
                    void.add(id(write))
                if id(write) not in void and fence not in self._fences:
                    await self._put(partition, write, tokens)
            except BackendUnavailable:  # The key is invalidated all the same.
                void.add(id(write))
        second = await log.invalidate(keys, False)
        await self._partitions.settle(keys)
        # If another write came between the rounds, its value may be the one that stands.
        return [(second, second == first + 1 and id(write) not in void) for write in writes]

    async def invalidate(self, names: Sequence[bytes], confirm: bool) -> int:
        self._fences.update(dict.fromkeys(name for name in names if name.startswith(FENCE)))
        for stale in list(self._fences)[:-_SECOND_CHANCES]:
            self._fences.pop(stale, None)
        for is_last in (False, True):
            await self._delete_tokens(names)
            position = await self._log.invalidate(names, confirm and is_last)
        await self._partitions.settle(names)
        return position

    async def _delete_tokens(self, names: Sequence[bytes]) -> None:
        keys: dict[int, list[bytes]] = defaultdict(list)
        for name in names:
            for partition in self._partitions.holders(name):
                keys[partition].append(b"t:" + name)
            if is_plain_key(name):
                keys[self._partitions.place(name)].append(b"v::" + name)
        await self._partitions.delete(keys)

    async def _tokens(self, partition: int, names: Sequence[bytes], ttl: float) -> list[bytes]:
        tokens = await self._partitions.tokens(partition, _token_keys(names), ttl)
        return [token[:TOKEN_BYTES] for token in tokens]

    async def _put(self, partition: int, write: Write, tokens: list[bytes]) -> bool:
        if write.payload is None:
            return False
        slot, expiry = write.slot, time.time() + write.ttl
        entry = b"%b\n%b\n%014d%b" % (
            b" ".join(slot.names),
            b"".join(tokens),
            1000 * expiry + 1,
            write.payload,
        )
        return await self._partitions.put(partition, b"v:%b:%b" % (slot.variant, slot.key), entry, write.ttl)

    async def position(self) -> int:
        return await self._log.position()

    async def heartbeat(self, process: bytes, applied: int | None, trust: float) -> Changes:
        if trust and await self._partitions.tend():
            await self._log.invalidate([EVERYTHING], False)  # For the local copies of what that node held.
        return await self._log.heartbeat(process, applied, trust)

    async def confirmed(self, position: int, waited: float) -> bool:
        return await self._log.confirmed(position, waited)

    async def add_to_counter(self, name: bytes, shards: int, amount: int) -> None:
        await self._partitions.add(random.choice(self._partitions.spread(name, shards)), b"n:" + name, amount)

    async def counter_value(self, name: bytes) -> int:
        """Every partition is asked, as other writers may use more shards, or had other nodes."""
        everywhere = dict.fromkeys(range(self._partitions.count), (b"n:" + name,))
        cells = await self._partitions.get_many(everywhere)
        if len(cells) < len(everywhere):
            raise BackendUnavailable("a node that may hold part of the counter is out of reach")
        return (sum(int(cell or 0) for (cell,) in cells.values()) + 2**63) % 2**64 - 2**63

    async def reset_counter(self, name: bytes) -> None:
        await self.counter_value(name)  # Raises if a node would be skipped.
        await self._partitions.delete(dict.fromkeys(range(self._partitions.count), (b"n:" + name,)))

    def close(self) -> None:
        self._partitions.close()
        self._log.close()


def _read_keys(slot: Slot) -> list[bytes]:
    return [b"v:%b:%b" % (slot.variant, slot.key), *[b"t:" + name for name in slot.names]]


def _token_keys(names: Sequence[bytes]) -> list[bytes]:
    return [b"t:" + name for name in names]


def _other_names(slot: Slot, stored: bytes | None) -> tuple[bytes, ...]:
    """A stored entry's names, if they aren't the slot's and are well formed."""
    names = tuple(match[0].split()) if stored and (match := _NAMES.match(stored)) else ()
    return names if names != slot.names and names[:2] == (slot.key, EVERYTHING) else ()


def _judge(names: tuple[bytes, ...], stored: bytes | None, tokens: Sequence[Any]) -> Found | None:
    """An entry is "<names>\\n<tokens>\\n<expiry in milliseconds, 14 digits><payload>"."""
    if stored is None or not all(tokens):
        return None
    header = b"%b\n%b\n" % (b" ".join(names), b"".join([token[:TOKEN_BYTES] for token in tokens]))
    start = len(header) + 14
    expiry = stored[start - 14 : start]
    if stored.startswith(header) and expiry.isdigit() and (ttl := int(expiry) / 1000 - time.time()) > 0:
        return Found(stored[start:], names, ttl)
    return None


def _lease_key(slot: Slot) -> bytes:
    return b"l:%b:%b" % (slot.variant, slot.key)


def _lease(owner: bytes, since: int, expiry: float, deadline: float) -> bytes:
    return b"%b %d %.4f %.4f" % (owner, since, expiry, deadline)


def _parse_lease(held: bytes | None) -> tuple[bytes, int, float, float]:
    try:
        owner, since, expiry, deadline = (held or b"").split()
        return owner, int(since), float(expiry), float(deadline)
    except ValueError:
        return b"", 0, 0, 0
