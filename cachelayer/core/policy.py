"""How the results of one function, view or table are loaded and kept."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cachelayer.errors import ConfigError
from cachelayer.shared.breaker import CircuitBreaker
from cachelayer.units import Duration, to_count, to_positive, to_seconds

Ttl = Duration | Callable[[Any], Duration]
DEFAULT_LOAD_TIMEOUT = 60.0
_DEFAULT_MAX_QUEUED = 100


class ConcurrencyLimit(NamedTuple):
    owner: str
    permits: int
    max_queued: int


def make_concurrency_limit(owner: str, max_concurrent: object, max_queued: object) -> ConcurrencyLimit | None:
    if max_concurrent is None:
        if max_queued is not None:
            raise ConfigError("max_queued needs max_concurrent: without it no load is queued")
        return None
    queued = _DEFAULT_MAX_QUEUED if max_queued is None else to_count(max_queued, "max_queued")
    return ConcurrencyLimit(owner, to_positive(max_concurrent, "max_concurrent"), queued)


@dataclass(slots=True)
class Policy:
    ttl: float | Callable[[Any], Duration]
    when: Callable[[Any], object] | None = None
    load_timeout: float = DEFAULT_LOAD_TIMEOUT
    borrows: bool = True
    """The loader may use something that ends with its caller, such as a database session."""
    refresh_ahead: float | None = None
    grace: float = 0
    """How long the server keeps an entry after it has expired."""
    limit: ConcurrencyLimit | None = None
    breaker: CircuitBreaker | None = None
    catch: tuple[type[Exception], ...] = (Exception,)
    """What counts as the origin failing."""
    refreshes: bool = False
    """There is an old value already, so a new one that is built on stale values would be no use."""
    waits: bool = True
    """False for a refresh, which is `Declined` rather than wait for a flight, a lease or a permit."""

    @property
    def is_refreshable(self) -> bool:
        """Whether its entries are refreshed before they expire, or kept for a while after."""
        return bool(self.refresh_ahead or self.grace)

    def seconds(self, result: object) -> float:
        return to_seconds(self.ttl(result), "ttl(result)") if callable(self.ttl) else self.ttl


def read_ttl(ttl: Ttl) -> float | Callable[[Any], Duration]:
    if ttl is None:
        raise ConfigError("ttl=None: every entry expires, so give a duration such as '10m' or '365d'")
    return ttl if callable(ttl) else to_seconds(ttl, "ttl")
