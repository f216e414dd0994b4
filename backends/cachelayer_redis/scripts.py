"""The Lua scripts, each joined with the shared parts that it uses."""

from collections.abc import Awaitable, Callable, Sequence
from hashlib import sha1
from importlib.resources import files
from typing import Any, TypeVar

from redis.exceptions import NoScriptError

R = TypeVar("R")
Send = Callable[[tuple[bytes, bytes], Sequence[R]], Awaitable[list[Any]]]
"""Gets the first two words of the command and some of the runs, and returns a reply for each."""


class Script:
    def __init__(self, name: str, *shared: str, has_prelude: bool = True) -> None:
        paths = [*(f"shared/{part}" for part in ("prelude",) * has_prelude + shared), name]
        self.text = b"\n".join((files("cachelayer_redis") / f"lua/{path}.lua").read_bytes() for path in paths)
        self.sha = sha1(self.text, usedforsecurity=False).hexdigest().encode()
        self.by_digest = b"EVALSHA", self.sha

    async def run(self, send: Send[R], runs: Sequence[R]) -> list[Any]:
        """Run the script once for each of `runs`, and return the replies, with error replies among them."""
        replies = await send(self.by_digest, runs)
        return await self.resend(send, runs, replies) if NoScriptError in map(type, replies) else replies

    async def resend(self, send: Send[R], runs: Sequence[R], replies: list[Any]) -> list[Any]:
        """A server that doesn't know the script's digest has run nothing, so it is safe to send the text."""
        if unknown := [index for index, reply in enumerate(replies) if type(reply) is NoScriptError]:
            again = await send((b"EVAL", self.text), [runs[index] for index in unknown])
            for index, reply in zip(unknown, again, strict=True):
                replies[index] = reply
        return replies


CONNECT = Script("connect")
POSITION = Script("position")
READ = Script("read", "find")
CLAIM = Script("claim", "find")
RENEW = Script("renew", "leases")
FILL = Script("fill", "leases", "writes")
REPLACE = Script("replace", "invalidations", "writes")
SWAP = Script("swap", "find", "invalidations", "writes")
INVALIDATE = Script("invalidate", "invalidations")
POST = Script("post")
HEARTBEAT = Script("heartbeat", "processes")
INVALIDATED_SINCE = Script("invalidated_since")
CLUSTER_CONNECT = Script("cluster_connect")
CLUSTER_TOKENS = Script("cluster_tokens", "writes")
CLUSTER_SWAP = Script("cluster_swap")
CONFIRMED = Script("confirmed", "processes")

LIMIT = Script("traffic/limit", has_prelude=False)
ROOM = Script("traffic/room")
ACQUIRE = Script("traffic/acquire")
EXTEND = Script("traffic/extend", "leases")

JOURNAL_APPEND = Script("journal/append", "journal", "invalidations")
JOURNAL_STATUS = Script("journal/status", "journal")
JOURNAL_TAKE = Script("journal/take", "journal")
JOURNAL_SETTLE = Script("journal/settle", "journal")
JOURNAL_RENEW = Script("journal/renew", "journal")
JOURNAL_REMOVE_DEAD = Script("journal/remove_dead", "journal")
