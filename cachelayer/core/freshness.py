"""Entries that are refreshed before they expire, or kept for a while after.

The server keeps such an entry for its TTL and a grace. A stamp before the value says how long before the end
it expires and is due for a refresh, so its age follows from the life that the server reports, and no two
processes compare clocks.
"""

import struct
from dataclasses import dataclass
from enum import Enum
from typing import ClassVar, NamedTuple
from zlib import crc32

from cachelayer.backend import Found
from cachelayer.core.policy import Policy
from cachelayer.local.entries import Call
from cachelayer.serialization.codec import Unreadable

_TIMES = struct.Struct("<dd")
_STAMP_BYTES = _TIMES.size + 4
_EARLIEST_REFRESH = 0.1  # Of the TTL, however slow the loader.
_LOOK_AGAIN_AFTER = 0.25


class Age(NamedTuple):
    due_in: float
    expires_in: float

    @property
    def local_life(self) -> float:
        """A copy ends when the entry is due, so that the next reader notices. The local hit needn't."""
        return self.due_in if self.due_in > 0 else min(self.expires_in, _LOOK_AGAIN_AFTER)


class Takes(Enum):
    NOT_DUE = "an entry that needs no refresh"
    UNEXPIRED = "an entry within its TTL"
    ANY = "an entry in its grace too"


@dataclass(slots=True)
class RefreshableCall(Call):
    takes: Takes = Takes.UNEXPIRED
    is_refreshable: ClassVar[bool] = True

    def is_due(self, found: Found) -> bool:
        try:
            return _read_stamp(found).due_in <= 0
        except Unreadable:
            return True

    def open(self, found: Found) -> tuple[bytes | memoryview, Age]:
        """Return the value's bytes and its age, or raise `Unreadable` if it is corrupt or too old."""
        age = _read_stamp(found)
        if (
            self.takes is not Takes.ANY
            and (age.due_in if self.takes is Takes.NOT_DUE else age.expires_in) <= 0
        ):
            raise Unreadable
        return found.payload[_STAMP_BYTES:], age


def new_age(policy: Policy, ttl: float, load_seconds: float) -> Age:
    if policy.refresh_ahead is None:
        return Age(ttl, ttl)
    due_in = policy.refresh_ahead * ttl
    return Age(max(due_in - load_seconds, min(due_in, _EARLIEST_REFRESH * ttl)), ttl)


def stamp(age: Age, life: float) -> bytes:
    times = _TIMES.pack(life - age.due_in, life - age.expires_in)
    return times + crc32(times).to_bytes(4, "little")


def _read_stamp(found: Found) -> Age:
    times, checksum = found.payload[: _TIMES.size], found.payload[_TIMES.size : _STAMP_BYTES]
    if crc32(times).to_bytes(4, "little") != checksum:
        raise Unreadable
    due_before_end, expires_before_end = _TIMES.unpack(times)
    return Age(found.ttl - due_before_end, found.ttl - expires_before_end)
