"""The off switch: a store that keeps no entries, in front of one that still does everything else."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from cachelayer.backend import Busy, Found, Granted, Slot, Store, Write


class _Forgetful:
    def __init__(self, store: Store) -> None:
        self.real = store

    def __getattr__(self, name: str) -> Any:
        return getattr(self.real, name)

    async def read(self, slot: Slot) -> None:
        return None

    async def read_many(self, slots: Sequence[Slot]) -> list[None]:
        return [None] * len(slots)

    async def claim(self, slot: Slot, *terms: Any) -> Found | Granted | Busy:
        is_entry = len(slot.names) > 1  # A writer's lease has only its own name.
        return Granted(await self.real.position()) if is_entry else await self.real.claim(slot, *terms)

    async def claim_many(self, slots: Sequence[tuple[Slot, bytes]], *terms: Any) -> list[Granted]:
        return [Granted(await self.real.position())] * len(slots)

    async def fill_many(self, writes: Sequence[tuple[Write, bytes]]) -> list[None]:
        return [None] * len(writes)

    async def replace(self, writes: Sequence[Write], fence: bytes) -> list[tuple[int, bool]]:
        return await self.real.replace([replace(write, payload=None) for write in writes], fence)

    async def swap(self, write: Write, old: bytes | None) -> int:
        return await self.real.invalidate([write.slot.key], False)


def switched(store: Store, is_on: bool) -> Store:
    real = store.real if isinstance(store, _Forgetful) else store
    return real if is_on else cast(Store, _Forgetful(real))
