"""A write as bytes: a format byte, and then `[key, value]`, or `[key]` for a delete, as a stored value."""

from typing import Any

from cachelayer.backend import Slot
from cachelayer.core.codec import Codec, Unreadable
from cachelayer.errors import UncacheableValue
from cachelayer.strategies.writing.rows import DELETED

_FORMAT = b"\x01"


def encode(codec: Codec, name: bytes, key: object, value: object) -> bytes:
    slot = Slot(name, b"", (), 1)
    try:
        return _FORMAT + codec.encode([key] if value is DELETED else [key, value], slot, "put()")
    except UncacheableValue:
        codec.encode(key, slot, "the key")  # These name the part that is at fault.
        codec.encode(value, slot, "put()")
        raise


def decode(codec: Codec, name: bytes, record: bytes) -> tuple[Any, Any]:
    try:
        if record.startswith(_FORMAT):
            key, *value = codec.decode(record[1:], Slot(name, b"", (), 1))
            return key, value[0] if value else DELETED
    except Unreadable:
        pass
    raise UncacheableValue(
        "a write in the journal can't be read here: it holds a class that this process hasn't imported "
        "or has with other fields, or is from a later release"
    )
