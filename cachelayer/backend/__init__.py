"""What a backend must provide. docs/architecture.md explains how the parts fit.

Everything that can be invalidated has a *name*: a key, a tag, a function, or `EVERYTHING`. Names are
printable ASCII without spaces, at most 160 bytes. An entry has up to 60,000, among them the keys of the
entries that it was built on. Each invalidation takes the next *position* in the namespace's log. A log that
is lost starts again at an unrelated position. All times are seconds.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeVar

from cachelayer.backend.journal import Journals, JournalTerms
from cachelayer.backend.traffic import Traffic
from cachelayer.errors import BackendUnavailable, ConfigError

EVERYTHING = b"*"
BARRIER = b"b:"
"""Covers no entry. It is invalidated only to wait for what came before."""
FENCE = b"w:"
"""Starts the name whose invalidation stops a write that was sent, but never answered."""
PASS_SECONDS = 5.0

T = TypeVar("T")
BOOLEANS = {
    "true": True,
    "1": True,
    "yes": True,
    "on": True,
    "false": False,
    "0": False,
    "no": False,
    "off": False,
}


def is_plain_key(name: bytes) -> bool:
    """Whether the name is a key of the by-key methods. Those have one copy, with an empty variant."""
    return name.startswith((b"k", FENCE))


def is_key(name: bytes) -> bool:
    """Whether the name is one entry's: a plain key, or a call of a function."""
    return name.startswith((b"k", b"c"))


def any_call_name(name: bytes) -> bytes | None:
    """For a call's key, the name that is invalidated along with any call of that function."""
    return b"a" + name[1:-33] if name.startswith(b"c") else None


def with_any_calls(names: Collection[bytes]) -> list[bytes]:
    """All that a store invalidates when it is given these names."""
    return [*names, *filter(None, dict.fromkeys(map(any_call_name, names)))]


def reaches(position: int, other: int) -> bool:
    """Whether a position is at or after another, in the same log."""
    return 0 <= position - other < 2**32


def run(operation: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, such as an operation of a blocking store."""
    try:
        operation.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    except Raised as box:
        error: BaseException = box.args[0]
    else:
        error = RuntimeError("a blocking store suspended")
    raise error


class Raised(BaseException):
    """Carries a loader's StopIteration out to `run`. A coroutine would make it a RuntimeError."""


class Refused(BackendUnavailable):
    """This operation failed, but others may work: the server sent an error, or one of its nodes is out."""


class PartlyDelivered(Refused):
    """Some nodes missed an invalidation. It needs no replay: the backend sees to them before any read."""


@dataclass(frozen=True)
class Address:
    """A parsed URL. `options` holds the query parameters that the backend declared."""

    scheme: str
    hosts: tuple[tuple[str, int | None], ...]
    path: str
    username: str | None = field(repr=False)
    password: str | None = field(repr=False)
    options: Mapping[str, str] = field(repr=False)

    def flag(self, name: str, default: bool = False) -> bool:
        value = BOOLEANS.get(self.options[name].lower()) if name in self.options else default
        if value is None:
            raise ConfigError(f"the URL's {name} must be true or false")
        return value

    def __str__(self) -> str:
        hosts = (
            (f"[{host}]" if ":" in host else host) + (f":{port}" if port else "") for host, port in self.hosts
        )
        return f"{self.scheme}://{','.join(hosts)}{self.path}"


@dataclass(frozen=True)
class Context:
    """What a backend needs to know of its cache."""

    address: Address
    namespace: str
    timeout: float
    max_staleness: float
    keeps_local_copies: bool
    local_bytes: int
    clock: Callable[[], float]
    bus: "Backend | None" = None
    """Another backend, whose log and messages are to be used."""
    tracking: bool = False
    """Report what other clients delete."""


@dataclass(slots=True)
class Slot:
    """Where one entry lives. Each variant of a key has its own value and lease."""

    key: bytes
    variant: bytes
    names: tuple[bytes, ...]
    """The names known to cover the entry: `key` first, and `EVERYTHING` among them."""
    shards: int
    """On how many nodes to keep a copy."""
    is_refreshable: ClassVar[bool] = False
    """The entry may be filled again before it expires, and its readers need to know the life left."""

    def is_due(self, found: "Found") -> bool:
        """Whether that may have happened by now, in which case a copy on another node is behind."""
        return False


@dataclass(slots=True)
class Found:
    """An unexpired entry, none of whose names was invalidated since it was written."""

    payload: bytes | memoryview
    names: tuple[bytes, ...]
    ttl: float
    """The life left. May be 0 if the cache keeps no local copies and the slot doesn't age."""


@dataclass(slots=True)
class Granted:
    """The caller may load."""

    since: int
    """The log's position, to hand back with the result."""


@dataclass(slots=True)
class Busy:
    """Another process is loading."""

    ask_again_in: float
    timeout_left: float


@dataclass(slots=True)
class Write:
    """A result on its way to the shared tier."""

    slot: Slot
    payload: bytes | None
    """None stores nothing, but the write is judged all the same."""
    ttl: float
    since: int | None
    """The write is void if one of the slot's names was, or may have been, invalidated after this."""
    refusal: Literal["too-large", "server-full"] | None = None
    """Set by whoever finds that the payload of a sound write can't be stored."""


@dataclass(slots=True)
class Changes:
    """The names invalidated after one position, up to another."""

    after: int | None
    position: int
    names: Sequence[bytes] | None
    """None if the log can't tell."""
    confirm: bool = False
    """Somebody waits for every process to acknowledge this position."""
    positions: Mapping[bytes, int] | None = None
    """Where each name was last invalidated, if not all were at `position`."""


@dataclass(slots=True)
class Released:
    """A lease that some process waits for has ended."""

    key: bytes


@dataclass(slots=True)
class Deleted:
    """Another client removed these from the server, and left nothing in the log."""

    names: Sequence[bytes]


Message = Changes | Released | Deleted


@dataclass(frozen=True)
class Finding:
    """One result of `cachelayer doctor`."""

    check: str
    level: Literal["ok", "warning", "failure"]
    text: str
    cure: str = ""


class Log(ABC):
    """The part of a store that orders invalidations and tells processes of them."""

    @abstractmethod
    async def invalidate(self, names: Sequence[bytes], confirm: bool) -> int:
        """Invalidate `with_any_calls(names)`, and return the position.

        No process hears of it before it is in effect.
        """

    @abstractmethod
    async def position(self) -> int:
        """The log's latest position."""

    @abstractmethod
    def close(self) -> None:
        """Drop the connections. The next operation opens new ones."""

    async def heartbeat(self, process: bytes, applied: int | None, trust: float) -> Changes:
        """Register a process for `trust` seconds (0 removes it), and return what it has missed."""
        raise NotImplementedError("a backend that doesn't deliver inline needs heartbeats")

    async def changes_since(self, since: int) -> Changes:
        """What a heartbeat would return, without registering anybody."""
        return await self.heartbeat(b"nobody", since, 0)

    async def confirmed(self, position: int, waited: float) -> bool:
        """Whether every process has applied this position, or must have lost its trust `waited` after it."""
        return True

    async def invalidated_since(self, since: int, names: Sequence[bytes]) -> bool | None:
        """Whether any of the names was, or None if the log can't tell. Only `PartitionedStore` asks."""
        return None

    async def post(self, board: bytes, process: bytes, notice: bytes, ttl: float, most: int) -> None:  # noqa: B027
        """Replace a process's notice on a board that operators read. Beyond `most`, the oldest go."""

    async def notices(self, board: bytes) -> list[bytes]:
        return []


class Store(Log):
    """The operations of a shared tier, written once: those of a blocking store never suspend.

    Each raises `BackendUnavailable` on failure, and is never retried. A lease's `owner` is
    `<process>.<load>`.
    """

    traffic = Traffic()

    @abstractmethod
    async def read(self, slot: Slot) -> Found | None:
        """Fetch a valid entry. It may carry more names than the slot knows."""

    @abstractmethod
    async def read_many(self, slots: Sequence[Slot]) -> list[Found | None]:
        """`read` for several slots, in as few round trips as possible."""

    @abstractmethod
    async def claim(
        self, slot: Slot, owner: bytes, lease: float, timeout: float, look: bool
    ) -> Found | Granted | Busy:
        """Return the valid entry (if `look`), or else take the lease, in one atomic step.

        A lease doesn't stand in the way if the same process holds it, or if one of the slot's names
        was invalidated after it was granted. Nobody is `Busy` while a pass marker stands.
        A `lease` of 0 only asks, and takes nothing.
        """

    @abstractmethod
    async def renew(self, leases: Sequence[tuple[Slot, bytes, float]]) -> None:
        """Set the life of each lease that its owner still holds. 0 releases it."""

    @abstractmethod
    async def fill_many(self, writes: Sequence[tuple[Write, bytes]]) -> Sequence[int | Refused | None]:
        """Store each load's result and release its owner's lease. Return the position, None if it is void,
        or a refusal that concerns it alone.

        A sound write that stores nothing leaves a pass marker for `PASS_SECONDS`.
        """

    async def claim_many(
        self, slots: Sequence[tuple[Slot, bytes]], lease: float, timeout: float, look: bool
    ) -> Sequence[Found | Granted | Busy | Refused]:
        """`claim` for each slot and owner. A refusal that concerns only one is in the place of its answer."""
        return [await _or_refusal(self.claim(slot, owner, lease, timeout, look)) for slot, owner in slots]

    @abstractmethod
    async def replace(self, writes: Sequence[Write], fence: bytes) -> list[tuple[int, bool]]:
        """Invalidate each key, then store its write unless void. Return (position, sound) for each.

        Does nothing once the name `fence` is invalidated: that is how a sender that gave up stops a
        delayed command.
        """

    @abstractmethod
    async def swap(self, write: Write, old: bytes | None) -> int | None:
        """`replace` a plain key's entry only if its payload is `old`, or it is missing and `old` is None.

        Return the position, or None if it holds something else. A `ttl` of 0 keeps the old entry's life.
        """

    @abstractmethod
    async def add_to_counter(self, name: bytes, shards: int, amount: int) -> None:
        """Counters never expire, and no invalidation touches them."""

    async def why_counters_can_vanish(self) -> str | None:
        """If a server may evict them: which one, and how to stop it."""
        return None

    @abstractmethod
    async def counter_value(self, name: bytes) -> int: ...

    @abstractmethod
    async def reset_counter(self, name: bytes) -> None: ...


async def _or_refusal(operation: Coroutine[Any, Any, T]) -> T | Refused:
    try:
        return await operation
    except Refused as refusal:
        return refusal


class Subscription(ABC):
    """A blocking feed of messages. It may lose some: heartbeats make up for that."""

    @abstractmethod
    def receive(self, timeout: float) -> Message | None:
        """Wait for one message. Raises `BackendUnavailable` once the feed is broken."""

    @abstractmethod
    def interrupt(self) -> None:
        """From another thread, end a wait early."""

    @abstractmethod
    def close(self) -> None:
        """End the feed."""


class Backend(ABC):
    """One cache's way to a shared tier. Registered by URL scheme in the group `cachelayer.backends`.

    The constructor validates the address, raising `ConfigError`, and doesn't connect. After a fork, or
    gevent's patch, the cache makes a new backend from the same context.
    """

    url_options: tuple[str, ...] = ()
    takes_bus = False
    takes_tracking = False
    replaces_in_one_step = True
    """False if a key is missing for a moment during `replace`. It never is during `swap`."""
    max_value_bytes: int

    def __init__(self, context: Context) -> None:
        self.context = context

    @abstractmethod
    def open(self, *, blocking: bool) -> Store:
        """Make a store for any number of threads or event loops."""

    def subscribe(self) -> Subscription | None:
        """Open a feed of messages, if the backend has one. Without one, the log is polled."""
        return None

    def open_journals(self, terms: JournalTerms) -> Journals | None:
        """Make a write-behind journal for this process, if the server can keep one."""
        return None

    def examine(self) -> list[Finding]:
        """Ask each server about its health and settings. It blocks."""
        return []

    def deliver_inline(self, listener: Callable[[Message], object]) -> bool:
        """Offer to skip feed and heartbeats: a backend inside this process calls the method itself."""
        return False
