"""The invalidation log and the notices."""

import time
from collections.abc import Sequence

from cachelayer.backend import (
    Changes,
    Log,
)
from cachelayer_redis import scripts
from cachelayer_redis.server import milliseconds
from cachelayer_redis.store.base import RedisBase


class RedisLog(RedisBase, Log):
    async def invalidate(self, names: Sequence[bytes], confirm: bool) -> int:
        reply = await self._run(scripts.INVALIDATE, b" ".join(names), self._server.channel, +confirm)
        return self._high_water.note(int(reply))

    async def position(self) -> int:
        return self._high_water.note(int(await self._run(scripts.POSITION)))

    async def invalidated_since(self, since: int, names: Sequence[bytes]) -> bool | None:
        reply = await self._run(scripts.INVALIDATED_SINCE, since, b" ".join(names))
        return None if reply is None else bool(reply)

    async def heartbeat(self, process: bytes, applied: int | None, trust: float) -> Changes:
        sent, after = time.monotonic(), b"" if applied is None else applied
        position, *missed = await self._run(scripts.HEARTBEAT, process, after, milliseconds(trust))
        changes = Changes(applied, self._high_water.note(int(position)), None)
        if missed:
            (log,) = missed
            changes.invalidated = {name: int(float(at)) for name, at in zip(log[::2], log[1::2], strict=True)}
        if trust:
            self._high_water.fresh_until = sent + trust
        return changes

    async def changes_since(self, since: int) -> Changes:
        return await RedisLog.heartbeat(self, b"nobody", since, 0)  # A subclass's may block.

    async def confirmed(self, position: int, waited: float) -> bool:
        return bool(
            await self._run(scripts.CONFIRMED, position, +(waited > self._trust), milliseconds(self._trust))
        )

    async def post(self, board: bytes, process: bytes, notice: bytes, ttl: float, most: int) -> None:
        await self._run(scripts.POST, board, process, notice, milliseconds(ttl), most)

    async def notices(self, board: bytes) -> list[bytes]:
        return await self._command("HVALS", b"%bb:%b" % (self._server.prefix, board))  # type: ignore[no-any-return]
