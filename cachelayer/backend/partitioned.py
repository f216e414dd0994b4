"""A store for servers that spread keys over partitions, and can't change two of them in one step.

Each partition has its own token for a name, so a read asks one node and no node is asked by every read.
One log orders invalidations for all. As nothing is atomic across them, order does the work:

- A fill takes its tokens, then checks the log, then writes. An invalidation that the check misses deletes
  those tokens afterwards.
- An invalidation deletes the tokens and appends to the log, and then does both again. A fill may slip in
  between the two, and an outer load may build on it and slip into the next round. So the rounds go on until
  one finds that no token was made since the last. Each further slip needs one more level of nesting.
- A write ends with such rounds for the entries that depend on its key, once its value is in place.

Expiry times and leases use the clients' wall clocks, since these servers report no exact time.
"""

import random
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeVar

from cachelayer.backend import (
    EVERYTHING,
    FENCE,
    PASS_SECONDS,
    Busy,
    Changes,
    Found,
    Granted,
    Log,
    Refused,
    Slot,
    Store,
    Write,
    is_plain_key,
    with_any_calls,
)
from cachelayer.backend.partitioned_formats import (
    Lease,
    entry,
    lease_key,
    pass_marker,
    read_keys,
    stored_names,
    valid_entry,
)
from cachelayer.backend.partitioned_tokens import Tokens
from cachelayer.backend.partitions import Item, Partitions
from cachelayer.backend.traffic import Traffic
from cachelayer.errors import BackendUnavailable

T = TypeVar("T")

_POLL = 0.02
_MAX_ROUNDS = 8
_SECOND_CHANCES = _MAX_FENCES = 1000


class PartitionedStore(Store):
    def __init__(
        self, partitions: Partitions, log: Log, fences: dict[bytes, None], traffic: Traffic | None = None
    ) -> None:
        """All the stores of one backend share `fences`."""
        self._partitions, self._log, self._fences = partitions, log, fences
        self._tokens = Tokens(partitions)
        self.traffic = traffic or Traffic()
        self._seen_tokens: dict[bytes, tuple[tuple[bytes, ...], list[bytes]]] = {}

    async def read(self, slot: Slot) -> Found | None:
        if slot.shards > 1:
            return await self._read_a_copy(slot)
        partition = self._partitions.place(slot.key)
        values = await self._partitions.get_entry(partition, read_keys(slot))
        return valid_entry(slot.names, values[0], values[1:]) or await self._check_others(
            partition, slot, values
        )

    async def read_many(self, slots: Sequence[Slot]) -> list[Found | None]:
        partitions = self._partitions
        places = [
            random.choice(partitions.spread(s.key, s.shards)) if s.shards > 1 else partitions.place(s.key)
            for s in slots
        ]
        fetched = await self._gather(places, list(map(read_keys, slots)))
        answers = [
            valid_entry(slot.names, values[0], values[1:]) if values else None
            for slot, values in zip(slots, fetched, strict=True)
        ]
        # Entries with names that their reader didn't know need one more trip.
        names = [
            _other_names(slot, values[0]) if values and not found else ()
            for slot, values, found in zip(slots, fetched, answers, strict=True)
        ]
        if more := [index for index, some in enumerate(names) if some]:
            tokens = await self._tokens.fetch([(places[index], names[index]) for index in more])
            for index, some in zip(more, tokens, strict=True):
                answers[index] = valid_entry(names[index], fetched[index][0], some)
        for index, slot in enumerate(slots):
            if slot.shards > 1 and (not (found := answers[index]) or slot.is_due(found)):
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
        if not (names := _other_names(slot, values[0])):
            return None
        (tokens,) = await self._tokens.fetch([(partition, names)])
        return valid_entry(names, values[0], tokens)

    async def _read_at(self, partition: int, slot: Slot) -> Found | None:
        values = await self._partitions.get(partition, read_keys(slot))
        return valid_entry(slot.names, values[0], values[1:]) or await self._check_others(
            partition, slot, values
        )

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
            tokens = _sole(await self._tokens.make([(chosen, found.names)], found.ttl))
            # Still valid once the tokens exist, so any invalidation will yet delete them.
            again = await self._read_at(first, slot)
            if again and again.names == found.names:
                copy = Slot(slot.key, slot.variant, again.names, 1)
                await self._partitions.put([entry(chosen, copy, tokens, bytes(again.payload), again.ttl)])
            return again
        except BackendUnavailable:
            return await self._read_at(first, slot)

    async def claim(
        self, slot: Slot, owner: bytes, lease: float, timeout: float, look: bool
    ) -> Found | Granted | Busy:
        return _sole(await self.claim_many([(slot, owner)], lease, timeout, look))

    async def claim_many(
        self, slots: Sequence[tuple[Slot, bytes]], lease: float, timeout: float, look: bool
    ) -> list[Found | Granted | Busy | Refused]:
        """A lease that ends leaves a note, so that a claimant who looked before the fill fails to swap."""
        partitions, answers = self._partitions, dict[int, Found | Granted | Busy | Refused]()
        places = [partitions.place(slot.key) for slot, _ in slots]
        keys = [[lease_key(slot), *read_keys(slot)] for slot, _ in slots]
        held: dict[int, bytes | None] = {}
        for index, ((slot, _), fetched) in enumerate(
            zip(slots, await self._gather(places, keys), strict=True)
        ):
            try:
                lease_held, *values = fetched or await partitions.get(places[index], keys[index])
                found = valid_entry(slot.names, values[0], values[1:])
                if look and (found := found or await self._check_others(places[index], slot, values)):
                    answers[index] = found
                else:
                    held[index] = lease_held
            except Refused as refusal:
                answers[index] = refusal

        now = time.time()
        live = {index: parsed for index in held if now < (parsed := Lease.parse(held[index])).expiry}
        passes = {index for index in live if live[index].owner == b"pass"}
        rivals = [i for i in live if i not in passes and _process(live[i].owner) != _process(slots[i][1])]
        voided = await self._invalidated([(live[index].since, slots[index][0].names) for index in rivals])
        for index, is_void in zip(rivals, voided, strict=True):
            if not is_void:
                answers[index] = Busy(min(_POLL, live[index].expiry - now), live[index].deadline - now)

        if free := [index for index in held if index not in answers]:
            since, now = await self._log.position(), time.time()
            answers |= dict.fromkeys(free, Granted(since))
            taken = [index for index in free if lease and index not in passes]
            terms = since, now + lease, now + timeout
            swaps = [
                (Item(places[i], keys[i][0], Lease(slots[i][1], *terms).pack(), lease), held[i])
                for i in taken
            ]
            swapped = dict(zip(taken, await partitions.swap(swaps), strict=True))
            answers |= {index: reply for index, reply in swapped.items() if isinstance(reply, Refused)}
            if lost := [index for index in taken if swapped[index] is False]:
                answers.update(
                    zip(
                        lost,
                        await self.claim_many([slots[i] for i in lost], lease, timeout, look),
                        strict=True,
                    )
                )
        return [answers[index] for index in range(len(slots))]

    async def _invalidated(self, questions: Sequence[tuple[int, Sequence[bytes]]]) -> list[bool | None]:
        """`invalidated_since` for each. As a rule the answer is no, and one question about all settles it."""
        if not questions:
            return []
        since, half = questions[0][0], len(questions) // 2
        if all(other == since for other, _ in questions):
            answer = await self._log.invalidated_since(
                since, list({n for _, names in questions for n in names})
            )
            if not (answer and half):
                return [answer] * len(questions)
        return await self._invalidated(questions[:half]) + await self._invalidated(questions[half:])

    async def renew(self, leases: Sequence[tuple[Slot, bytes, float]]) -> None:
        """One node's trouble doesn't cost the leases on the others."""
        places, swaps = [self._partitions.place(slot.key) for slot, _, _ in leases], []
        fetched = await self._gather(places, [[lease_key(slot)] for slot, _, _ in leases])
        for place, (slot, owner, life), values in zip(places, leases, fetched, strict=True):
            if values and (held := Lease.parse(values[0])).owner == owner:
                renewed = held._replace(expiry=time.time() + life if life else 0).pack()
                swaps.append((Item(place, lease_key(slot), renewed, life or PASS_SECONDS), values[0]))
        await self._partitions.swap(swaps)

    async def fill_many(self, writes: Sequence[tuple[Write, bytes]]) -> list[int | Refused | None]:
        tokens = await self._make_tokens([write for write, _ in writes])
        places = {self._partitions.place(write.slot.key) for write, _ in writes}
        doubted = {place for place in places if not await self._partitions.were_sound_to_read(place)}
        invalidated = await self._invalidated([(write.since or 0, write.slot.names) for write, _ in writes])
        answers: list[int | Refused | None] = [None] * len(writes)
        sound, items, unproven, void = [], [], [], []
        for index, (write, owner) in enumerate(writes):
            slot, some, is_void = write.slot, tokens[index], invalidated[index]
            if isinstance(some, Refused):
                answers[index] = some
                continue
            # If the log overflowed during the load, tokens that last through the next one are proof too.
            if is_void is None and (is_void := self._seen_tokens.pop(slot.key, None) != (slot.names, some)):
                unproven.append(write)
            if is_void or self._partitions.place(slot.key) in doubted:
                void.append((slot, owner, 0.0))
                continue
            place, answers[index] = self._partitions.place(slot.key), write.since
            if write.payload is None:
                items.append(pass_marker(place, slot))
            else:
                sound.append((index, len(items)))
                items.append(entry(place, slot, some, write.payload, write.ttl))
                items.append(Item(place, lease_key(slot), Lease(owner, 0, 0, 0).pack(), PASS_SECONDS))
        if unproven:
            await self._keep_tokens(unproven)
        if void:
            await self.renew(void)
        stored = await self._partitions.put(items)
        for index, at in sound:
            if isinstance(stored[at], Refused):
                answers[index] = stored[at]
            elif not stored[at]:
                writes[index][0].refusal = "too-large"
                await self._partitions.put([pass_marker(items[at].partition, writes[index][0].slot)])
        return answers

    async def _keep_tokens(self, writes: Sequence[Write]) -> None:
        if len(self._seen_tokens) >= _SECOND_CHANCES:
            self._seen_tokens.clear()
        for write, tokens in zip(writes, await self._make_tokens(writes, 3600), strict=True):
            if not isinstance(tokens, Refused):
                self._seen_tokens[write.slot.key] = write.slot.names, tokens

    async def replace(self, writes: Sequence[Write], fence: bytes) -> list[tuple[int, bool]]:
        keys, log = [write.slot.key for write in writes], self._log
        conditional = [write for write in writes if write.since is not None]
        before = await log.position() if conditional else 0
        void = {
            id(w) for w in conditional if await log.invalidated_since(w.since or 0, w.slot.names) is not False
        }
        await self._tokens.delete(keys)
        first = await log.invalidate(with_any_calls(keys), False)
        await self._tokens.delete(keys)
        entries = {}
        for write, tokens in zip(writes, await self._make_tokens(writes), strict=True):
            # The log can't tell another's invalidation of the key from ours, so any at all is a doubt.
            if isinstance(tokens, Refused) or (
                write.since is not None
                and (
                    first != before + 1
                    or not await self._partitions.were_sound_to_read(self._partitions.place(write.slot.key))
                    or await log.invalidated_since(first, write.slot.names) is not False
                )
            ):
                void.add(id(write))  # The key is invalidated all the same.
            elif id(write) not in void and fence not in self._fences and write.payload is not None:
                place = self._partitions.place(write.slot.key)
                entries[id(write)] = entry(place, write.slot, tokens, write.payload, write.ttl)
        stored = dict(zip(entries, await self._partitions.put([*entries.values()]), strict=True))
        for write in writes:
            if isinstance(stored.get(id(write)), Refused):
                void.add(id(write))
            elif stored.get(id(write)) is False:
                write.refusal = "too-large"
        last, rounds = await self._take_rounds(keys, of_dependents_only=True)
        # If another write came between the rounds, its value may be the one that stands.
        return [(last, last == first + rounds and id(write) not in void) for write in writes]

    async def swap(self, write: Write, old: bytes | None) -> int | None:
        """The entry's token stays, or the next swap's entry could lose its own before this one has ended."""
        slot, partitions = write.slot, self._partitions
        place, keys = partitions.place(slot.key), read_keys(slot)
        lease, *values = await partitions.get(place, [lease_key(slot), *keys])
        found = valid_entry(slot.names, values[0], values[1:]) or await self._check_others(
            place, slot, values
        )
        if (found and found.payload) != old:
            return None
        if not found and time.time() < Lease.parse(lease).expiry:  # A fill may be past its check of the log.
            await self.invalidate([slot.key], False)
        if write.payload is None:
            item = Item(place, keys[0], b"deleted", 1)
        elif write.ttl or not (found and values[0]):
            tokens = _sole(await self._make_tokens([write]))
            if found and found.names == slot.names and not valid_entry(slot.names, values[0], tokens):
                return None  # It was invalidated meanwhile, and new tokens would revive it.
            item = entry(place, slot, tokens, write.payload, write.ttl)
        else:
            item = Item(place, keys[0], values[0][: -len(found.payload)] + write.payload, found.ttl)
        if not _sole(await partitions.swap([(item, values[0])])):
            return None
        position, _ = await self._take_rounds([slot.key], of_dependents_only=True)
        return position

    async def invalidate(self, names: Sequence[bytes], confirm: bool) -> int:
        self._fences.update(dict.fromkeys(name for name in names if name.startswith(FENCE)))
        for stale in list(self._fences)[:-_MAX_FENCES]:
            self._fences.pop(stale, None)
        position, _ = await self._take_rounds(names, confirm)
        return position

    async def _take_rounds(
        self, names: Sequence[bytes], confirm: bool = False, of_dependents_only: bool = False
    ) -> tuple[int, int]:
        """Return the last position, and the number of rounds."""
        for number in range(1, _MAX_ROUNDS + 1):
            found_any = await self._tokens.delete(names, of_dependents_only)
            is_last = number == _MAX_ROUNDS or (number > 1 and not found_any)
            position = await self._log.invalidate(with_any_calls(names), confirm and is_last)
            if is_last:
                break
        await self._partitions.settle(names)
        return position, number

    async def _make_tokens(self, writes: Sequence[Write], ttl: float = 0) -> list[list[bytes] | Refused]:
        wanted = [(self._partitions.place(write.slot.key), write.slot.names) for write in writes]
        return await self._tokens.make(wanted, ttl or max(write.ttl for write in writes))

    async def position(self) -> int:
        return await self._log.position()

    async def heartbeat(self, process: bytes, applied: int | None, trust: float) -> Changes:
        if trust and await self._partitions.tend():
            await self._log.invalidate([EVERYTHING], False)  # For the local copies of what that node held.
        return await self._log.heartbeat(process, applied, trust)

    async def confirmed(self, position: int, waited: float) -> bool:
        return await self._log.confirmed(position, waited)

    async def post(self, board: bytes, process: bytes, notice: bytes, ttl: float, most: int) -> None:
        await self._log.post(board, process, notice, ttl, most)

    async def notices(self, board: bytes) -> list[bytes]:
        return await self._log.notices(board)

    async def add_to_counter(self, name: bytes, shards: int, amount: int) -> None:
        await self._partitions.add(random.choice(self._partitions.spread(name, shards)), b"n:" + name, amount)

    async def why_counters_can_vanish(self) -> str | None:
        return await self._partitions.why_counters_can_vanish()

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


def _sole(answers: Sequence[T | Refused]) -> T:
    if isinstance(answer := answers[0], Refused):
        raise answer
    return answer


def _other_names(slot: Slot, stored: bytes | None) -> tuple[bytes, ...]:
    """A stored entry's names, if reading the slot's keys may not have fetched all their tokens."""
    names = stored_names(slot, stored)
    return names if names != slot.names or any(map(is_plain_key, names[1:])) else ()


def _process(owner: bytes) -> bytes:
    return owner.partition(b".")[0]
