"""Reading and overwriting entries."""

from collections.abc import Sequence
from typing import Any

from cachelayer.backend import EntryStore, Found, Slot, Write
from cachelayer_redis import scripts
from cachelayer_redis.server import milliseconds, pack_bytes
from cachelayer_redis.store.base import RedisBase

_MAX_VARIANTS = 10_000
_MAX_ENTRIES_REMEMBERED, _MAX_NAMES_REMEMBERED = 2000, 32


class _MoreNames(Exception):
    """The entry has other names than the reader knew, so its tokens weren't all fetched."""


class RedisEntries(RedisBase, EntryStore):
    async def read(self, slot: Slot) -> Found | None:
        """Plain commands are cheaper than a script, but fetch only the tokens known beforehand."""
        key, tokens = b"%b%b:%b" % (self._values, slot.variant, slot.key), self._tokens
        if names := self._last_names.get(key) if slot.variant in self._read_by_script else slot.names:
            packed = pack_bytes((b"MGET", key, *[tokens + name for name in names]))
            count = 1
            if self._wants_ttl or slot.is_refreshable:
                packed, count = pack_bytes((b"PTTL", key)) + packed, 2
            replies = await (
                self._read(packed, count) if self._replicas else self._transport.execute(packed, count)
            )
            ttl_ms, fetched = replies[0] if count == 2 else 0, replies[-1]
            if type(fetched) is not list or type(ttl_ms) is not int:
                self._raise_errors([ttl_ms, fetched])
            try:
                return _check(names, fetched.pop(0), fetched, ttl_ms)
            except _MoreNames:
                pass
        found = self._found(slot, await self._run(scripts.READ, slot.variant, slot.key))
        self._last_names.pop(key, None)
        if found and found.names is not slot.names and len(found.names) <= _MAX_NAMES_REMEMBERED:
            if len(self._last_names) >= _MAX_ENTRIES_REMEMBERED:
                self._last_names.clear()
            self._last_names[key] = found.names
        return found

    async def read_many(self, slots: Sequence[Slot]) -> list[Found | None]:
        answers: list[Found | None] = [None] * len(slots)
        scripted = list(range(len(slots)))
        if self._read_by_script.isdisjoint([slot.variant for slot in slots]):
            keys = [b"%b%b:%b" % (self._values, slot.variant, slot.key) for slot in slots]
            names = list({name for slot in slots for name in slot.names})
            wants_ttl = self._wants_ttl or any(slot.is_refreshable for slot in slots)
            commands = [(b"PTTL", key) for key in keys if wants_ttl]
            commands.append((b"MGET", *keys, *[self._tokens + name for name in names]))  # type: ignore[arg-type]
            replies = await self._read(b"".join(map(pack_bytes, commands)), len(commands))
            self._raise_errors(replies)
            fetched, scripted = replies.pop(), []
            token_of = dict(zip(names, fetched[len(keys) :], strict=True)).get
            for index, slot in enumerate(slots):
                try:
                    tokens = [*map(token_of, slot.names)]
                    answers[index] = _check(
                        slot.names, fetched[index], tokens, replies[index] if replies else 0
                    )
                except _MoreNames:
                    scripted.append(index)
        if scripted:
            replies = await self._run_many(scripts.READ, [(slots[i].variant, slots[i].key) for i in scripted])
            for index, reply in zip(scripted, replies, strict=True):
                answers[index] = self._found(slots[index], reply)
        return answers

    async def _read(self, packed: bytes, count: int) -> list[Any]:
        probe = "ZRANGE", self._log, -1, -1, "WITHSCORES"
        replies = (
            await self._replicas.read(self._transports, probe, packed, count) if self._replicas else None
        )
        return replies or await self._transport.execute(packed, count)

    def _found(self, slot: Slot, reply: list[Any] | None) -> Found | None:
        """Read an entry that a script has checked."""
        if reply is None:
            return None
        stored, ttl_ms = reply
        names_end = stored.index(b"\n")
        names = tuple(stored[:names_end].split())
        if names == slot.names:
            names = slot.names
            self._read_by_script.discard(slot.variant)
        elif len(self._read_by_script) < _MAX_VARIANTS:
            self._read_by_script.add(slot.variant)
        return Found(_payload(stored, stored.index(b"\n", names_end + 1) + 1), names, ttl_ms / 1000)

    async def replace(self, writes: Sequence[Write], fence: bytes) -> list[tuple[int, bool]]:
        replies = await self._run_many(
            scripts.REPLACE, [(*self._write_arguments(write), fence) for write in writes]
        )
        for write, (_, sound, is_full) in zip(writes, replies, strict=True):
            if sound and is_full:
                note_full(write)
        return [(self._high_water.note(int(position)), bool(sound)) for position, sound, _ in replies]

    async def swap(self, write: Write, old: bytes | None) -> int | None:
        position = await self._run(scripts.SWAP, *self._write_arguments(write), old or b"")
        return self._high_water.note(int(position)) if position else None

    def _write_arguments(self, write: Write) -> tuple[bytes | int, ...]:
        slot, since = write.slot, b"" if write.since is None else write.since
        names = b" ".join(slot.names)
        return (
            slot.variant,
            slot.key,
            names,
            since,
            milliseconds(write.ttl),
            write.payload or b"",
            self._server.channel,
        )


def note_full(write: Write) -> None:
    if write.payload:
        write.refusal = "server-full"


def _check(names: tuple[bytes, ...], stored: bytes | None, tokens: list[Any], ttl_ms: int) -> Found | None:
    if stored is None:
        return None
    joined = b" ".join(names)
    if all(tokens) and stored.startswith(header := b"%b\n%b\n" % (joined, b" ".join(tokens))):
        return Found(_payload(stored, len(header)), names, ttl_ms / 1000)
    if stored.startswith(joined + b"\n"):
        return None
    raise _MoreNames


def _payload(stored: bytes, start: int) -> bytes | memoryview:
    """Copying a few bytes is cheaper than making a view of them."""
    return stored[start:] if len(stored) < 2000 else memoryview(stored)[start:]
