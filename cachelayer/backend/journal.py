"""Where `WriteBehind` keeps what it has acknowledged, until it is saved.

A journal is a list of *entries*, one for each write, and a table of each key's latest *record*. A flusher
always saves the latest record, so writes are coalesced, and an entry whose key has none is already saved.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

FLUSHER_LEASE_SECONDS = 3.0


class JournalTerms(NamedTuple):
    """What a backend needs to know to open a journal."""

    name: bytes
    accept_loss: bool
    """The user accepts a journal that may lose what it has acknowledged."""
    is_beside_the_cache: bool
    """It is on the server whose entries it makes out of date."""


class Appended(NamedTuple):
    """The result of an append."""

    backlog: int
    position: int | None
    """Of the key's invalidation, if the journal made one in the same step."""


class JournalEntry(NamedTuple):
    """One write, with its key's latest record. The record is None if it is already saved."""

    id: int
    """Above that of every earlier entry."""
    key: bytes
    version: int
    """The id of the key's latest entry."""
    record: bytes | None


class Status(NamedTuple):
    """How many entries wait, how old the oldest is, and how many dead letters there are."""

    backlog: int
    oldest: int
    """The lowest id. 0 if there is no entry, as are the next two."""
    newest: int
    age: float
    dead: int


class Dead(NamedTuple):
    """A dead letter: a record that couldn't be saved, and the reason."""

    key: bytes
    record: bytes
    error: str


class Journal(ABC):
    """Each operation is atomic, raises `BackendUnavailable` on failure, and never suspends if blocking."""

    async def check(self) -> None:  # noqa: B027
        """Raise `ConfigError` if it could lose what it has acknowledged."""

    @abstractmethod
    async def append(self, key: bytes, record: bytes, limit: int) -> Appended | None:
        """Return once the write is safe, or None if entries and dead letters number `limit` already."""

    @abstractmethod
    async def latest(self, key: bytes) -> bytes | None:
        """Return the key's latest record, or None if nothing of it waits to be saved."""

    @abstractmethod
    async def status(self) -> Status:
        """Describe the backlog."""

    @abstractmethod
    async def take(self, flusher: bytes, first: int, count: int) -> list[JournalEntry] | None:
        """Become or stay the one flusher, and read entries from an id on. None if there is another."""

    @abstractmethod
    async def settle(
        self,
        flusher: bytes,
        taken: Sequence[JournalEntry],
        saved: bool,
        done: Sequence[int],
        error: str | None = None,
    ) -> bool:
        """End a `take`, which has one of `taken` for each key, and remove the entries in `done`.

        A record that was saved, or is given up with an `error`, goes unless a later one has come. One
        that was given up becomes its key's dead letter, and one that was saved removes it.

        False if another flusher has taken over. This one may have saved over later values, so those
        are appended again.
        """

    @abstractmethod
    async def renew(self, flusher: bytes, seconds: float) -> None:
        """Stay the flusher for so long. 0 ends it."""

    @abstractmethod
    async def dead_letters(self, count: int) -> list[Dead]:
        """Return up to `count` dead letters, in any order."""

    @abstractmethod
    async def remove_dead(self, keys: Sequence[bytes], replay: bool) -> int:
        """Return how many there were. If `replay`, append each, unless its key has a later record."""

    @abstractmethod
    def close(self) -> None:
        """Drop the connections. The next operation opens new ones."""


class Journals(NamedTuple):
    """One journal, for both kinds of caller."""

    blocking: Journal
    asyncio: Journal
    invalidate: bool = False
    """Whether an append invalidates its key in the same step."""
