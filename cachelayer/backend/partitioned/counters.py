"""Counters, each of which may have a part on every partition."""

import random

from cachelayer.backend import (
    CounterStore,
)
from cachelayer.backend.counters import wrap_int64
from cachelayer.backend.partitioned.base import PartitionedBase
from cachelayer.errors import BackendUnavailable


class PartitionedCounters(PartitionedBase, CounterStore):
    async def add_to_counter(self, name: bytes, shards: int, amount: int) -> None:
        await self._partitions.add(random.choice(self._partitions.spread(name, shards)), b"n:" + name, amount)

    async def counter_value(self, name: bytes) -> int:
        """Every partition is asked, as other writers may use more shards, or had other nodes."""
        everywhere = dict.fromkeys(range(self._partitions.count), (b"n:" + name,))
        cells = await self._partitions.get_many(everywhere)
        if len(cells) < len(everywhere):
            raise BackendUnavailable("a node that may hold part of the counter is out of reach")
        return wrap_int64(sum(int(cell or 0) for (cell,) in cells.values()))

    async def reset_counter(self, name: bytes) -> None:
        await self.counter_value(name)  # Raises if a node would be skipped.
        await self._partitions.delete(dict.fromkeys(range(self._partitions.count), (b"n:" + name,)))

    async def why_counters_can_vanish(self) -> str | None:
        return await self._partitions.why_counters_can_vanish()
