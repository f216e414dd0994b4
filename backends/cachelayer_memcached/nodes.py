"""The nodes as partitions. Keys are placed by ketama hashing, and never moved because a node is down."""

import os
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress

from pymemcache.client.base import Client
from uhashring import HashRing

from cachelayer.backend import Context, PartlyDelivered, Refused, is_plain_key
from cachelayer.backend.partitioned import TOKEN_BYTES, Partitions
from cachelayer.backend.tls import tls_context
from cachelayer.errors import ConfigError
from cachelayer_memcached.membership import Membership
from cachelayer_memcached.node import Node, NodeClient, TooLarge, expiry

_LAYOUT = 1
_DELETES_PER_TRIP = 500


class Nodes(Partitions):
    def __init__(self, context: Context) -> None:
        address, prefix = context.address, f"{context.namespace}:#{_LAYOUT}:".encode()
        tls = tls_context(address)
        worked: set[str] = set()
        nodes = [
            Node(host, port or 11211, prefix, context.timeout, tls, worked) for host, port in address.hosts
        ]
        weights = address.options.get("weights", ",".join("1" * len(nodes))).split(",")
        if len(weights) != len(nodes) or not all(w.isdecimal() and 0 < int(w[:5]) <= 1000 for w in weights):
            raise ConfigError(
                "weights has one whole number from 1 to 1000 for each host, as in ?weights=2,1,1"
            )
        weight_of = {node.name: int(weight) for node, weight in zip(nodes, weights, strict=True)}
        if len(weight_of) < len(nodes):
            raise ConfigError("the URL names a host twice: use ?weights= to give one more keys")
        self.all = sorted(nodes, key=lambda node: node.name)
        self.count = len(nodes)
        self.membership = Membership(self.all)
        self._number = {node.name: number for number, node in enumerate(self.all)}
        self._ring = HashRing({node.name: weight_of[node.name] for node in self.all}, hash_fn="ketama")

    def place(self, key: bytes) -> int:
        return self._number[self._ring.get_node(key.decode())] if self.count > 1 else 0

    def spread(self, key: bytes, copies: int) -> Sequence[int]:
        return [
            self._number[node["nodename"]] for node in self._ring.range(key.decode(), min(copies, self.count))
        ]

    def holders(self, name: bytes) -> Sequence[int]:
        """Under another list of nodes, any of them may have had the key."""
        return range(self.count)

    def _node(self, partition: int) -> Node:
        if not self.membership.checked:
            self.membership.tend()
        return self.all[partition]

    async def get(self, partition: int, keys: Sequence[bytes]) -> list[bytes | None]:
        return self._node(partition).call(NodeClient.fetch, keys)  # type: ignore[no-any-return]

    async def get_many(self, keys: Mapping[int, Sequence[bytes]]) -> dict[int, list[bytes | None]]:
        values = {}
        for partition, some in keys.items():
            with suppress(Refused):
                values[partition] = await self.get(partition, some)
        return values

    async def tokens(self, partition: int, keys: Sequence[bytes], ttl: float) -> list[bytes]:
        """A token's value ends in its expiry, as `touch` can't be told never to shorten a life."""
        node, tokens = self._node(partition), {}
        while missing := [key for key in keys if key not in tokens]:
            stored, now = node.call(Client.gets_many, missing), time.time()
            for key in missing:
                value, version = stored.get(key, (b"", None))
                token, until = value[:TOKEN_BYTES], value[TOKEN_BYTES:]
                if not (token.isalnum() and until.isdigit() and len(until) < 12):
                    token, until = os.urandom(TOKEN_BYTES // 2).hex().encode(), b"0"
                life = 1.1 * ttl + 10  # The margin spares most fills the write.
                renewed = b"%b%d" % (token, now + life), *([version] if version else [])
                if int(until) > now + ttl or node.call(
                    Client.cas if version else Client.add, key, *renewed, expiry(life)
                ):
                    tokens[key] = token
        return [tokens[key] for key in keys]

    async def put(self, partition: int, key: bytes, value: bytes, ttl: float) -> bool:
        try:
            return bool(self._node(partition).call(Client.set, key, value, expiry(ttl)))
        except TooLarge:
            return False

    async def swap(self, partition: int, key: bytes, old: bytes | None, new: bytes, ttl: float) -> bool:
        node = self._node(partition)
        if old is None:
            return bool(node.call(Client.add, key, new, expiry(ttl)))
        value, version = node.call(Client.gets, key)
        return bool(value == old and node.call(Client.cas, key, new, version, expiry(ttl)))

    async def delete(self, keys: Mapping[int, Sequence[bytes]]) -> None:
        def delete_from(node: Node) -> None:
            some = keys[self._number[node.name]]
            for start in range(0, len(some), _DELETES_PER_TRIP):
                node.call(Client.delete_many, some[start : start + _DELETES_PER_TRIP])

        self.membership.on_each([self.all[partition] for partition in keys], delete_from)

    async def settle(self, names: Sequence[bytes]) -> None:
        skipped = self.membership.strike_out_skipped()
        if skipped and any(
            not is_plain_key(name) or self.all[self.place(name)].name in skipped for name in names
        ):
            raise PartlyDelivered(
                f"{', '.join(sorted(skipped))} missed it, and will be emptied before it is used"
            )

    async def add(self, partition: int, key: bytes, amount: int) -> None:
        node = self._node(partition)
        while node.call(Client.incr, key, amount % 2**64) is None:
            node.call(Client.add, key, b"0")

    async def tend(self) -> bool:
        return self.membership.tend()

    def close(self) -> None:
        for node in self.all:
            node.close()
