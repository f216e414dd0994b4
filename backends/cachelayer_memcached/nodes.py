"""The nodes as partitions. Keys are placed by ketama hashing, and never moved because a node is down."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from pymemcache.client.base import Client
from uhashring import HashRing

from cachelayer.backend import Context, PartlyDelivered, Refused, can_cover_entries, is_plain_key
from cachelayer.backend.partitions import TOKEN_BYTES, Item, Partitions
from cachelayer.backend.tls import tls_context
from cachelayer.errors import ConfigError
from cachelayer_memcached.health import may_evict
from cachelayer_memcached.membership import Membership
from cachelayer_memcached.node import CHANGES_PER_TRIP, Node, NodeClient, Storing, fan_out

Q = TypeVar("Q")
A = TypeVar("A")

_LAYOUT = 1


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
            self.membership.check_nodes()
        return self.all[partition]

    async def get(self, partition: int, keys: Sequence[bytes]) -> list[bytes | None]:
        return self._node(partition).call(NodeClient.fetch, keys)  # type: ignore[no-any-return]

    async def get_many(self, keys: Mapping[int, Sequence[bytes]]) -> dict[int, list[bytes | None]]:
        asked = {self._node(partition): some for partition, some in keys.items()}
        replies = fan_out(asked, NodeClient.send_get, NodeClient.receive_values).values()
        return {place: reply for place, reply in zip(keys, replies, strict=True) if isinstance(reply, list)}

    async def tokens(
        self, wanted: Sequence[tuple[int, Sequence[bytes]]], ttl: float
    ) -> list[list[bytes] | Refused]:
        return self._by_node(partial(_tokens, ttl), wanted)

    async def put(self, items: Sequence[Item]) -> list[bool | Refused]:
        return self._by_node(_put, [(item.partition, item) for item in items])

    async def swap(self, items: Sequence[tuple[Item, bytes | None]]) -> list[bool | Refused]:
        return self._by_node(_swap, [(item.partition, (item, old)) for item, old in items])

    def _by_node(
        self, ask: Callable[[Node, list[Q]], list[A]], questions: Sequence[tuple[int, Q]]
    ) -> list[A | Refused]:
        indexes, answers = defaultdict(list), dict[int, A | Refused]()
        for index, (partition, _) in enumerate(questions):
            indexes[partition].append(index)
        for partition, some in indexes.items():
            try:
                answers.update(
                    zip(some, ask(self._node(partition), [questions[i][1] for i in some]), strict=True)
                )
            except Refused as refusal:
                answers |= dict.fromkeys(some, refusal)
        return [answers[index] for index in range(len(questions))]

    async def delete(self, keys: Mapping[int, Sequence[bytes]]) -> bool:
        found_any = self._delete(keys)
        if self.membership.has_skipped:
            self.membership.mark_skipped_stale()
            found_any |= self._delete(keys)
        return found_any

    def _delete(self, keys: Mapping[int, Sequence[bytes]]) -> bool:
        found, steps = [], (NodeClient.send_changes, NodeClient.receive_lines)
        for start in range(0, max(map(len, keys.values()), default=0), CHANGES_PER_TRIP):
            changes = {
                self.all[partition]: [(b"delete", key, b"") for key in some[start : start + CHANGES_PER_TRIP]]
                for partition, some in keys.items()
            }
            found += self.membership.on_each(changes, steps, _deleted_any)
        return any(found)

    async def reads_only_synced_nodes(self, partition: int) -> bool:
        with suppress(Refused):
            return self.membership.is_up_to_date(self.all[partition])
        return False

    async def finish_invalidation(self, names: Sequence[bytes]) -> None:
        skipped = self.membership.mark_skipped_stale()
        if skipped and any(
            not is_plain_key(name) or self.all[self.place(name)].name in skipped
            for name in names
            if can_cover_entries(name)
        ):
            raise PartlyDelivered(
                f"{', '.join(sorted(skipped))} missed it, and will be emptied before it is used"
            )

    async def add(self, partition: int, key: bytes, amount: int) -> None:
        node = self._node(partition)
        while node.call(Client.incr, key, amount % 2**64) is None:
            node.call(Client.add, key, b"0")

    async def why_counters_can_vanish(self) -> str | None:
        if node := next(filter(may_evict, self.all), None):
            return f"memcached://{node.name} may evict it: keep counters on Redis"
        return None

    async def check_nodes(self) -> bool:
        return self.membership.check_nodes()

    def close(self) -> None:
        for node in self.all:
            node.close()


def _deleted_any(node: Node, replies: list[bytes]) -> bool:
    if others := set(replies) - {b"DELETED", b"NOT_FOUND"}:
        raise Refused(f"memcached://{node.name}: {others.pop()[:60]!r}")
    return b"DELETED" in replies


def _tokens(ttl: float, node: Node, wanted: list[Sequence[bytes]]) -> list[list[bytes]]:
    """A token's value ends in its expiry, as `touch` can't be told never to shorten a life."""
    tokens: dict[bytes, bytes] = {}
    life = 1.1 * ttl + 10  # The margin spares most fills the write.
    while missing := list({key for keys in wanted for key in keys if key not in tokens}):
        stored, now, writes = node.call(Client.gets_many, missing), time.time(), []
        for key in missing:
            value, version = stored.get(key, (b"", b""))
            token, until = value[:TOKEN_BYTES], value[TOKEN_BYTES:]
            if not (token.isalnum() and until.isdigit() and len(until) < 12):
                token, until = os.urandom(TOKEN_BYTES // 2).hex().encode(), b"0"
            if int(until) > now + ttl:
                tokens[key] = token
            else:
                writes.append(
                    (b"cas" if version else b"add", key, b"%b%d" % (token, now + life), life, version)
                )
        tokens |= {key: value[:TOKEN_BYTES] for _, key, value, _, _ in _those_stored(node, writes)}
    return [[tokens[key] for key in keys] for keys in wanted]


def _put(node: Node, items: list[Item]) -> list[bool]:
    return list(map(bool, node.call(NodeClient.store, [(b"set", *item[1:], b"") for item in items])))


def _swap(node: Node, items: list[tuple[Item, bytes | None]]) -> list[bool]:
    held = [item.key for item, old in items if old is not None]
    stored, writes = node.call(Client.gets_many, held) if held else {}, []
    for (_, key, new, ttl), old in items:
        value, version = stored.get(key, (None, b""))
        if value == old:
            writes.append((b"cas" if version else b"add", key, new, ttl, version))
    swapped = {key for _, key, *_ in _those_stored(node, writes)}
    return [item.key in swapped for item, _ in items]


def _those_stored(node: Node, writes: list[Storing]) -> list[Storing]:
    replies = node.call(NodeClient.store, writes) if writes else []
    if None in replies:
        raise Refused(f"memcached://{node.name} has no room: the value is above its -I limit, or it is full")
    return [write for write, is_stored in zip(writes, replies, strict=True) if is_stored]
