"""What the read flow is asked for: one call, of one source."""

from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from cachelayer.backend import Slot
from cachelayer.errors import ConfigError
from cachelayer.units import Duration, to_seconds

if TYPE_CHECKING:
    from cachelayer.core.admission import Limit
    from cachelayer.core.breaker import CircuitBreaker
    from cachelayer.core.local import Entry

Ttl = Duration | Callable[[Any], Duration]
DEFAULT_LOAD_TIMEOUT = 60.0


@dataclass(slots=True, eq=False)
class Source:
    """A cached function, or the by-key methods: its part of the local tier, and its counters."""

    name: str
    copy: bool = True
    compresses: bool = False
    """Large values go to the shared tier compressed."""
    local_share: float = 1.0
    """The part of the local tier that it may take."""
    table: dict[Hashable, "Entry"] = field(default_factory=dict)
    local_bytes: int = 0
    missed_last: bool = False
    retired_hits: int = 0
    """Local hits of entries that are gone. Live entries count their own."""
    shared_hits: int = 0
    loads: int = 0
    coalesced: int = 0
    stale_served: int = 0
    errors: int = 0
    load_seconds: float = 0
    results: int = 0
    result_bytes: int = 0
    largest_result: int = 0
    bypassed: Counter[str] = field(default_factory=Counter)

    def forget_counts(self) -> None:
        self.retired_hits = self.shared_hits = self.loads = self.coalesced = self.stale_served = (
            self.errors
        ) = 0
        self.load_seconds = self.results = self.result_bytes = self.largest_result = 0
        self.bypassed.clear()


@dataclass(slots=True)
class Policy:
    """How a source's results are loaded and kept."""

    ttl: float | Callable[[Any], Duration]
    when: Callable[[Any], object] | None = None
    load_timeout: float = DEFAULT_LOAD_TIMEOUT
    borrows: bool = True
    """The loader may use something that ends with its caller, such as a database session."""
    refresh_ahead: float | None = None
    grace: float = 0
    """How long the server keeps an entry after it has expired."""
    limit: "Limit | None" = None
    breaker: "CircuitBreaker | None" = None
    catch: tuple[type[Exception], ...] = (Exception,)
    """What counts as the origin failing."""
    refreshes: bool = False
    """There is an old value already, so a new one that is built on stale values would be no use."""
    waits: bool = True
    """False for a refresh, which is `Declined` rather than wait for a flight, a lease or a place."""

    def seconds(self, result: object) -> float:
        return to_seconds(self.ttl(result), "ttl(result)") if callable(self.ttl) else self.ttl


def read_ttl(ttl: Ttl) -> float | Callable[[Any], Duration]:
    if ttl is None:
        raise ConfigError("ttl=None: every entry expires, so give a duration such as '10m' or '365d'")
    return ttl if callable(ttl) else to_seconds(ttl, "ttl")


@dataclass(slots=True)
class Call(Slot):
    source: Source
    local_key: Hashable
