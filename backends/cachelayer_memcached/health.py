"""What a Memcached says of itself."""

from collections.abc import Iterator

from pymemcache.client.base import Client

from cachelayer.backend import Finding, Refused
from cachelayer_memcached.node import Node


def _stats(client: Client) -> dict[bytes, object]:
    prefix, client.key_prefix = client.key_prefix, b""  # It would go before the argument too.
    try:
        return {b"evicts": client.stats("settings")[b"evictions"], **client.stats()}
    finally:
        client.key_prefix = prefix


def may_evict(node: Node) -> bool:
    """A proxy or a hosted server that shows no settings may."""
    try:
        return bool(node.call(_stats)[b"evicts"] != b"off")
    except Refused:
        node.call(Client.get, b"position")  # Raises if it is out of reach.
        return True


def examine(node: Node) -> Iterator[Finding]:
    try:
        stats = node.call(_stats, even_if_out=True)
    except Refused as error:
        yield Finding("node", "failure", str(error), "Start it. Until then its keys are not cached.")
        return
    used = f"{node.name} uses {stats[b'bytes'] >> 20} of {stats[b'limit_maxbytes'] >> 20} MiB"
    if stats[b"evicts"] == b"off":
        yield Finding("eviction", "warning", f"{used}, and never evicts", "Start it without -M.")
    elif stats[b"evictions"]:
        cure = "Raise -m if the hit ratio is low. Counters can be evicted too."
        yield Finding("eviction", "warning", f"{used}, and has evicted {stats[b'evictions']:,} items", cure)
    else:
        yield Finding("eviction", "ok", used)
    yield Finding(
        "persistence", "ok", f"{node.name} keeps nothing, so write-behind needs a journal elsewhere"
    )
