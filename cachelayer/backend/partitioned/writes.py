"""Overwriting entries."""

import time
from collections.abc import Sequence

from cachelayer.backend import Refused, Write, with_any_calls
from cachelayer.backend.partitioned.base import only_answer
from cachelayer.backend.partitioned.formats import Lease, entry, lease_key, read_keys, valid_entry
from cachelayer.backend.partitioned.log import PartitionedLog
from cachelayer.backend.partitioned.reads import PartitionedReads
from cachelayer.backend.partitions import Item


class PartitionedWrites(PartitionedReads, PartitionedLog):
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
                    or not await self._partitions.reads_only_synced_nodes(
                        self._partitions.place(write.slot.key)
                    )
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
        last, rounds = await self._invalidate_in_rounds(keys, of_dependents_only=True)
        # If another write came between the rounds, its value may be the one that stands.
        return [(last, last == first + rounds and id(write) not in void) for write in writes]

    async def swap(self, write: Write, old: bytes | None) -> int | None:
        """The entry's token stays, or the next swap's entry could lose its own before this one has ended."""
        slot, partitions = write.slot, self._partitions
        place, keys = partitions.place(slot.key), read_keys(slot)
        lease, *values = await partitions.get(place, [lease_key(slot), *keys])
        found = await self._find(place, slot, values)
        if (found and found.payload) != old:
            return None
        if not found and time.time() < Lease.parse(lease).expiry:  # A fill may be past its check of the log.
            await self.invalidate([slot.key], False)
        if write.payload is None:
            item = Item(place, keys[0], b"deleted", 1)
        elif write.ttl or not (found and values[0]):
            tokens = only_answer(await self._make_tokens([write]))
            if found and found.names == slot.names and not valid_entry(slot.names, values[0], tokens):
                return None  # It was invalidated meanwhile, and new tokens would revive it.
            item = entry(place, slot, tokens, write.payload, write.ttl)
        else:
            item = Item(place, keys[0], values[0][: -len(found.payload)] + write.payload, found.ttl)
        if not only_answer(await partitions.swap([(item, values[0])])):
            return None
        position, _ = await self._invalidate_in_rounds([slot.key], of_dependents_only=True)
        return position
