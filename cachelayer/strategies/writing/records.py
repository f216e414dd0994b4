"""A write as bytes: a format byte, and then `[key, value]`, or `[key]` for a delete, as a stored value."""

from typing import Any, NamedTuple

from cachelayer.backend import Slot
from cachelayer.backend.journal import Dead
from cachelayer.errors import UncacheableValue
from cachelayer.serialization.codec import Codec, Unreadable, written_at
from cachelayer.strategies.writing.migration import Migration, Mismatch, describe
from cachelayer.strategies.writing.table import DELETED

_FORMAT = b"\x01"
UNREADABLE = "a write in the journal can't be read here"
"""Every release begins its error so, which is how flushers know the dead letters to take up again."""


class Write(NamedTuple):
    key: Any
    value: Any
    why_partial: str
    """Why it may not be all that another release wrote. Empty if it is whole."""


def encode(codec: Codec, name: bytes, key: object, value: object) -> bytes:
    slot = Slot(name, b"", (), 1)
    try:
        return _FORMAT + codec.encode([key] if value is DELETED else [key, value], slot, "put()", describe)
    except UncacheableValue:
        codec.encode(key, slot, "the key")  # These name the part that is at fault.
        codec.encode(value, slot, "put()")
        raise


def decode(codec: Codec, name: bytes, record: bytes) -> Write:
    """Raises `UncacheableValue` if this process can make nothing of it."""
    migration, why = Migration(), "it is damaged, or from a later release, or pickled in another way"
    try:
        if record.startswith(_FORMAT):
            key, *value = codec.decode(record[1:], Slot(name, b"", (), 1), resolve=migration.resolve)
            return Write(key, value[0] if value else DELETED, "; ".join(sorted(migration.partial_reasons)))
    except Unreadable as error:
        if isinstance(error.__cause__, Mismatch):
            why = str(error.__cause__)
    raise UncacheableValue(f"{UNREADABLE}: {why}")


def was_only_unreadable(codec: Codec, letter: Dead) -> bool:
    """Whether a dead letter was given up for being unreadable, and can be read whole here."""
    try:
        return UNREADABLE in letter.error and not decode(codec, letter.key, letter.record).why_partial
    except UncacheableValue:
        return False


def time_of(record: bytes) -> int | None:
    """When it was written, by the writer's clock."""
    return written_at(record[1:])
