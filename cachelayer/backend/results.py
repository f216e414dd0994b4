"""What a store answers when it is asked for an entry or a lease."""

from dataclasses import dataclass


@dataclass(slots=True)
class Found:
    """An unexpired entry, none of whose names was invalidated since it was written."""

    payload: bytes | memoryview
    names: tuple[bytes, ...]
    ttl: float
    """The life left. May be 0 if the cache keeps no local copies and the slot isn't refreshable."""


@dataclass(slots=True)
class Granted:
    """The caller may load."""

    since: int
    """The log's position, to hand back with the result."""


@dataclass(slots=True)
class Busy:
    """Another process is loading."""

    ask_again_in: float
    """Seconds until the caller should claim again, unless a `Released` message comes first."""
    timeout_left: float
    """Seconds until the other process's load times out."""
