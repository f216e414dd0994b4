"""The store's operations as Redis commands. lua/shared/prelude.lua describes the keys."""

import time
from collections.abc import Sequence
from math import ceil
from typing import Any

from redis.exceptions import NoScriptError

from cachelayer.backend import (
    PASS_SECONDS,
    Busy,
    Changes,
    Context,
    Found,
    Granted,
    Refused,
    Slot,
    Store,
    Write,
)
from cachelayer_redis import scripts
from cachelayer_redis.health import eviction_problem, parse_info
from cachelayer_redis.replicas import Replicas, Seen
from cachelayer_redis.scripts import Script
from cachelayer_redis.server import Server, pack_bytes, pack_command
from cachelayer_redis.traffic import open_traffic
from cachelayer_redis.transports import Transports

_MAX_VARIANTS = 10_000


class _MoreNames(Exception):
    """The entry has other names than the reader knew, so its tokens weren't all fetched."""


class RedisStore(Store):
    def __init__(
        self,
        server: Server,
        context: Context,
        transports: Transports,
        seen: Seen,
        replicas: Replicas | None = None,
    ) -> None:
        self._server, self._transports, self._transport = server, transports, transports[server]
        self._seen, self._replicas = seen, replicas
        self._log, self._counters = server.prefix + b"log", server.prefix + b"n:"
        self._values, self._tokens = server.prefix + b"v:", server.prefix + b"t:"
        self._wants_ttl = context.keeps_local_copies
        self._trust = context.max_staleness
        route = server.prefix, self._transport.execute
        self.traffic = open_traffic(lambda name: route, server.channel, self._raise_errors)
        self._read_by_script: set[bytes] = set()
        """The variants whose last entry had more names than its reader knew."""

    async def read(self, slot: Slot) -> Found | None:
        """Plain commands are cheaper than a script, but fetch only the tokens known beforehand."""
        if slot.variant not in self._read_by_script:
            key, tokens = b"%b%b:%b" % (self._values, slot.variant, slot.key), self._tokens
            packed = pack_bytes((b"MGET", key, *[tokens + name for name in slot.names]))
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
                return _check(slot, fetched.pop(0), fetched, ttl_ms)
            except _MoreNames:
                pass
        return self._found(slot, await self._run(scripts.READ, slot.variant, slot.key))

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
                    answers[index] = _check(slot, fetched[index], tokens, replies[index] if replies else 0)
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

    async def claim(
        self, slot: Slot, owner: bytes, lease: float, timeout: float, look: bool
    ) -> Found | Granted | Busy:
        return self._claimed(
            slot, await self._run(scripts.CLAIM, *_claiming(slot, owner, lease, timeout, look))
        )

    async def claim_many(
        self, slots: Sequence[tuple[Slot, bytes]], lease: float, timeout: float, look: bool
    ) -> list[Found | Granted | Busy]:
        runs = [_claiming(slot, owner, lease, timeout, look) for slot, owner in slots]
        return [*map(self._claimed, [slot for slot, _ in slots], await self._run_many(scripts.CLAIM, runs))]

    def _claimed(self, slot: Slot, reply: Any) -> Found | Granted | Busy:
        if type(reply) is bytes:
            return Granted(self._seen.note(int(reply)))
        if type(reply[0]) is int:
            return Busy(reply[0] / 1000, reply[1] / 1000)
        return self._found(slot, reply)  # type: ignore[return-value]

    async def renew(self, leases: Sequence[tuple[Slot, bytes, float]]) -> None:
        arguments = [
            part
            for slot, owner, life in leases
            for part in (slot.variant, slot.key, owner, milliseconds(life))
        ]
        await self._run(scripts.RENEW, self._server.channel, *arguments)

    async def fill_many(self, writes: Sequence[tuple[Write, bytes]]) -> list[int | None]:
        runs = [(*self._describe(write), owner, milliseconds(PASS_SECONDS)) for write, owner in writes]
        replies = await self._run_many(scripts.FILL, runs)
        for index, reply in enumerate(replies):
            if type(reply) is list:
                _note_full(writes[index][0])
                (replies[index],) = reply
        return [int(reply) if reply else None for reply in replies]

    async def replace(self, writes: Sequence[Write], fence: bytes) -> list[tuple[int, bool]]:
        replies = await self._run_many(scripts.REPLACE, [(*self._describe(write), fence) for write in writes])
        for write, (_, sound, is_full) in zip(writes, replies, strict=True):
            if sound and is_full:
                _note_full(write)
        return [(self._seen.note(int(position)), bool(sound)) for position, sound, _ in replies]

    async def swap(self, write: Write, old: bytes | None) -> int | None:
        position = await self._run(scripts.SWAP, *self._describe(write), old or b"")
        return self._seen.note(int(position)) if position else None

    def _describe(self, write: Write) -> tuple[bytes | int, ...]:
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

    async def invalidate(self, names: Sequence[bytes], confirm: bool) -> int:
        reply = await self._run(scripts.INVALIDATE, b" ".join(names), self._server.channel, +confirm)
        return self._seen.note(int(reply))

    async def position(self) -> int:
        return self._seen.note(int(await self._run(scripts.POSITION)))

    async def invalidated_since(self, since: int, names: Sequence[bytes]) -> bool | None:
        reply = await self._run(scripts.INVALIDATED_SINCE, since, b" ".join(names))
        return None if reply is None else bool(reply)

    async def heartbeat(self, process: bytes, applied: int | None, trust: float) -> Changes:
        sent, after = time.monotonic(), b"" if applied is None else applied
        position, *missed = await self._run(scripts.HEARTBEAT, process, after, milliseconds(trust))
        changes = Changes(applied, self._seen.note(int(position)), None)
        if missed:
            (log,) = missed
            changes.names = log[::2]
            changes.positions = {name: int(float(at)) for name, at in zip(log[::2], log[1::2], strict=True)}
        if trust:
            self._seen.fresh_until = sent + trust
        return changes

    async def changes_since(self, since: int) -> Changes:
        return await RedisStore.heartbeat(self, b"nobody", since, 0)  # A subclass's may block.

    async def post(self, board: bytes, process: bytes, notice: bytes, ttl: float, most: int) -> None:
        await self._run(scripts.POST, board, process, notice, milliseconds(ttl), most)

    async def notices(self, board: bytes) -> list[bytes]:
        return await self._command("HVALS", b"%bb:%b" % (self._server.prefix, board))  # type: ignore[no-any-return]

    async def add_to_counter(self, name: bytes, shards: int, amount: int) -> None:
        await self._command("INCRBY", self._counters + name, amount)

    async def why_counters_can_vanish(self) -> str | None:
        problem = eviction_problem(parse_info(await self._command("INFO", "memory")))
        return problem and f"{self._server.name} {problem}"

    async def counter_value(self, name: bytes) -> int:
        return int(await self._command("GET", self._counters + name) or 0)

    async def reset_counter(self, name: bytes) -> None:
        await self._command("DEL", self._counters + name)

    async def confirmed(self, position: int, waited: float) -> bool:
        return bool(
            await self._run(scripts.CONFIRMED, position, +(waited > self._trust), milliseconds(self._trust))
        )

    def close(self) -> None:
        self._transports.close()

    async def _command(self, *command: object) -> Any:
        replies = await self._transport.execute(pack_command(command), 1)
        self._raise_errors(replies)
        return replies[0]

    async def _run(self, script: Script, *arguments: bytes | int) -> Any:
        return (await self._run_many(script, [arguments]))[0]

    async def _run_many(self, script: Script, runs: Sequence[tuple[bytes | int, ...]]) -> list[Any]:
        execute, key = self._transport.execute, self._log
        packed = b"".join(
            [pack_command((b"EVALSHA", script.sha, b"1", key, *arguments)) for arguments in runs]
        )
        replies = await execute(packed, len(runs))
        for index, reply in enumerate(replies):
            if isinstance(reply, NoScriptError):  # It didn't run, so sending it again is safe.
                (reply,) = await execute(pack_command((b"EVAL", script.text, b"1", key, *runs[index])), 1)
                replies[index] = reply
        self._raise_errors(replies)
        return replies

    def _raise_errors(self, replies: list[Any]) -> None:
        for reply in replies:
            if isinstance(reply, Exception):
                failure = self._server.failure(reply)
                if not isinstance(failure, Refused):  # A demoted primary: its name may lead elsewhere by now.
                    self.close()
                raise failure


def _claiming(slot: Slot, owner: bytes, lease: float, timeout: float, look: bool) -> tuple[bytes | int, ...]:
    names = b" ".join(slot.names)
    return slot.variant, slot.key, names, owner, milliseconds(lease), milliseconds(timeout), +look


def _note_full(write: Write) -> None:
    if write.payload:
        write.refusal = "server-full"


def _check(slot: Slot, stored: bytes | None, tokens: list[Any], ttl_ms: int) -> Found | None:
    if stored is None:
        return None
    names = b" ".join(slot.names)
    if all(tokens) and stored.startswith(header := b"%b\n%b\n" % (names, b" ".join(tokens))):
        return Found(_payload(stored, len(header)), slot.names, ttl_ms / 1000)
    if stored.startswith(names + b"\n"):
        return None
    raise _MoreNames


def _payload(stored: bytes, start: int) -> bytes | memoryview:
    """Copying a few bytes is cheaper than making a view of them."""
    return stored[start:] if len(stored) < 2000 else memoryview(stored)[start:]


def milliseconds(seconds: float) -> int:
    return ceil(seconds * 1000)
