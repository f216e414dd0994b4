"""The Lua scripts, each joined with the shared parts that it uses."""

from hashlib import sha1
from importlib.resources import files


class Script:
    def __init__(self, name: str, *shared: str, has_prelude: bool = True) -> None:
        paths = [*(f"shared/{part}" for part in ("prelude",) * has_prelude + shared), name]
        self.text = b"\n".join((files("cachelayer_redis") / f"lua/{path}.lua").read_bytes() for path in paths)
        self.sha = sha1(self.text, usedforsecurity=False).hexdigest().encode()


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
