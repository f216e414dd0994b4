"""Values as bytes: msgpack inside a checked, versioned envelope.

A value that msgpack would change travels as a list of its parts, ending in a marker that indexes the
envelope's table of kinds.
"""

import hmac
import pickle
import struct
from collections.abc import Callable, Iterable
from inspect import isawaitable, iscoroutine
from typing import Any, TypeVar
from zlib import crc32

import msgpack

from cachelayer.backend import Slot
from cachelayer.core.classes import class_name
from cachelayer.core.keys import digest, freezers
from cachelayer.core.kinds import Kind, Unsupported, add_kind, kind_named, kind_of
from cachelayer.errors import ConfigError, UncacheableValue

T = TypeVar("T")

MAX_DEPTH = 128
NATIVE = frozenset({str, int, float, bool, bytes, type(None)})

_FORMAT = 1
_HEADER = struct.Struct("<BIi")  # Format; CRC-32 of all that follows it; the table's length.
_CHECKED_FROM = 5
_PICKLED = -1  # In place of the table's length.
_SIGNATURE_BYTES = 32


class Unreadable(Exception):
    """Stored bytes that must count as a miss."""


class OtherRelease(Unreadable):
    """A sound entry that holds a class which this process lacks, or has in another shape."""

    def __init__(self, name: str, shape_here: str | None) -> None:
        self.variant = digest((name, shape_here), 4)


def register_type(
    cls: type[T], encode: Callable[[T], Any], decode: Callable[[Any], T], *, version: int | str = 1
) -> None:
    """Let instances of exactly `cls` be stored, and be used as arguments.

    `encode` returns anything storable, and `decode` turns that back into an equal instance. Entries
    written under another `version` read as misses.
    """
    if not (isinstance(cls, type) and callable(encode) and callable(decode)):
        raise ConfigError("register_type takes a class, an encoding function and a decoding function")
    if cls in NATIVE or cls in (list, dict, tuple, set, frozenset):
        raise ConfigError(f"{cls.__name__} is built in, and can't be registered")
    kind = Kind(
        class_name(cls),
        lambda value: [encode(value)],
        lambda parts: decode(parts[0]),
        shape=f"v{version}",
        labels=(".encode()",),
    )
    add_kind(cls, kind)
    freezers.pop(cls, None)


class Codec:
    def __init__(self, namespace: str, pickle_secret: bytes | None) -> None:
        self._namespace = namespace.encode()
        self._secret = pickle_secret

    def encode(self, value: object, slot: Slot, label: str) -> bytes:
        """Raises `UncacheableValue`, naming `label` as where the value came from."""
        if isawaitable(value):
            if iscoroutine(value):
                value.close()
            raise UncacheableValue(
                f"{label} gave an awaitable: cache an `async def` function, or use cache.aio"
            )
        try:
            table, body = _Packing().pack(value)
            length = len(table)
        except Unsupported as error:
            body = self._pickle(value, label, error)
            table, length = self._sign(slot, body), _PICKLED
        checksum = crc32(body, crc32(length.to_bytes(4, "little", signed=True) + table))
        return b"".join((_HEADER.pack(_FORMAT, checksum, length), table, body))

    def decode(self, payload: bytes | memoryview, slot: Slot) -> Any:
        """Raises `Unreadable`, whatever is wrong with the bytes."""
        try:
            view = memoryview(payload)
            version, checksum, length = _HEADER.unpack_from(view)
            if version != _FORMAT or checksum != crc32(view[_CHECKED_FROM:]):
                raise Unreadable
            rest = view[_HEADER.size :]
            if length == 0:
                return msgpack.unpackb(rest, strict_map_key=False, unicode_errors="surrogatepass")
            if length != _PICKLED:
                return _unpack(rest[:length], rest[length:])
            signature, body = rest[:_SIGNATURE_BYTES], rest[_SIGNATURE_BYTES:]
            if self._secret and hmac.compare_digest(signature, self._sign(slot, body)):
                return pickle.loads(body)
        except Unreadable:
            raise
        except Exception as error:
            raise Unreadable from error
        raise Unreadable

    def _pickle(self, value: object, label: str, why: Unsupported) -> bytes:
        path = "".join(reversed(why.path))
        problem = f"can't store the value from {label}: value{path[:120]} {why.problem}."
        if not self._secret:
            raise UncacheableValue(
                f"{problem} Return plain data, a dataclass or a pydantic model, "
                "or teach the cache the type with cachelayer.register_type()."
            ) from None
        try:
            return pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        except Exception as error:
            raise UncacheableValue(f"{problem} Pickling it failed too: {error}") from None

    def _sign(self, slot: Slot, body: bytes | memoryview) -> bytes:
        signature = hmac.new(
            self._secret or b"", b"cachelayer %b %b " % (self._namespace, slot.key), "sha256"
        )
        signature.update(body)
        return signature.digest()


class _Packing:
    """One value's walk."""

    def __init__(self) -> None:
        self._markers: dict[Kind, Any] = {}

    def pack(self, value: object) -> tuple[bytes, bytes]:
        try:
            tree = self._flatten(value, MAX_DEPTH)
        except RecursionError:
            raise Unsupported("is nested too deeply") from None
        body = msgpack.packb(tree, default=self._big_int, unicode_errors="surrogatepass")
        table = msgpack.packb([(kind.name, kind.shape) for kind in self._markers]) if self._markers else b""
        return table, body

    def _flatten(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if cls in NATIVE:
            return value
        if depth == 0:
            raise Unsupported(f"contains itself, or is nested more than {MAX_DEPTH} deep")
        if cls is list:
            return self._flatten_all(value, depth, _index_step)
        if cls is dict:
            if NATIVE.issuperset(map(type, value)):
                if NATIVE.issuperset(map(type, value.values())):
                    return value
                flat = self._flatten_all(value.values(), depth, lambda i: f"[{list(value)[i]!r:.40}]")
                return dict(zip(value, flat, strict=True))
            kind, parts = _PAIRS, _PAIRS.split(value)
        elif found := kind_of(cls):
            kind, parts = found, found.split(value)
        else:
            raise Unsupported.type_of(value)
        if not kind.scalar:
            try:
                parts = self._flatten_all(
                    parts, depth, lambda i: kind.labels[i] if i < len(kind.labels) else f"[{i}]"
                )
            except Unsupported as error:
                if error.path[-1] == "" and len(error.path) > 1:  # An attribute, found in a dict.
                    error.path[-2] = "." + error.path[-2].strip("[']")
                raise
        parts.append(self._markers.get(kind) or self._add_marker(kind))
        return parts

    def _flatten_all(self, items: Iterable[Any], depth: int, step: Callable[[int], str]) -> list[Any]:
        flat: list[Any] = []
        try:
            for item in items:
                flat.append(item if type(item) in NATIVE else self._flatten(item, depth - 1))
        except Unsupported as error:
            error.path.append(step(len(flat)))
            raise
        return flat

    def _big_int(self, number: int) -> list[Any]:
        kind = kind_of(int)
        assert kind
        return [*kind.split(number), self._markers.get(kind) or self._add_marker(kind)]

    def _add_marker(self, kind: Kind) -> Any:
        marker = self._markers[kind] = msgpack.ExtType(0, b"%d" % len(self._markers))
        return marker


def _index_step(index: int) -> str:
    return f"[{index}]"


# A dict whose keys need kinds of their own.
_PAIRS = Kind(
    "dict",
    lambda v: [list(v), list(v.values())],
    lambda p: dict(zip(*p, strict=True)),
    labels=(".keys()", ".values()"),
)
add_kind(dict, _PAIRS)


def _unpack(table: memoryview, body: memoryview) -> Any:
    kinds = {}
    for index, (name, shape) in enumerate(msgpack.unpackb(table)):
        kind = kind_named(name)
        if kind is None or kind.shape != shape:
            raise OtherRelease(name, kind.shape if kind else None)
        kinds[b"%d" % index] = kind
    return msgpack.unpackb(
        body,
        ext_hook=lambda _, index: kinds[index],
        list_hook=_rebuild,
        strict_map_key=False,
        unicode_errors="surrogatepass",
    )


def _rebuild(parts: list[Any]) -> Any:
    return parts.pop().build(parts) if parts and type(parts[-1]) is Kind else parts
