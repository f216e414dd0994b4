"""What one cache's guards share in this process, however often they are made anew."""

import re
from collections.abc import Callable, Hashable
from typing import Literal
from uuid import UUID
from weakref import WeakKeyDictionary

from cachetools import LRUCache

from cachelayer.backend.local_limits import LocalLimits
from cachelayer.backend.local_rooms import LocalRooms
from cachelayer.cache import Cache
from cachelayer.config import reject_unknown
from cachelayer.core.engine import Engine
from cachelayer.core.reporter import Metrics
from cachelayer.errors import ConfigError, UncacheableArgument
from cachelayer.runtime import process
from cachelayer.serialization.keys import digest

OnOutage = Literal["local", "open", "closed"]

FORMAT = 1
_MAX_TALLIES = 500
is_readable = re.compile(r"[!-\"$-~]{1,64}").fullmatch


class Tally:
    def __init__(self, kind: str, name: str, events: tuple[str, ...]) -> None:
        self.kind, self.name, self.counts = kind, name, dict.fromkeys(events, 0)
        self.levels: Callable[[], dict[str, float]] = dict

    def figures(self) -> Metrics:
        return Metrics(self.kind, self.name, dict(self.counts), self.levels())


class Home:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._tallies: LRUCache[tuple[str, str], Tally] = LRUCache(_MAX_TALLIES)
        self._lock = process.Lock()
        self._restart(True)
        process.on_restart(self._restart)

    def _restart(self, forked: bool) -> None:
        if not forked:
            return
        self.limits, self.rooms = LocalLimits(self._clock), LocalRooms(self._clock)
        """For an outage."""
        self.refused: dict[Hashable, tuple[float, int, int, float]] = {}
        """By hit: until when, which rule binds, its units left, and when all are back."""
        for tally in self._tallies.values():
            tally.counts.update(dict.fromkeys(tally.counts, 0))

    def tally(self, engine: Engine, kind: str, name: str, *events: str) -> Tally:
        with self._lock:
            tally = self._tallies.setdefault((kind, name), Tally(kind, name, events))
        with engine.lock:
            engine.parts.add(tally)
        return tally


_homes: WeakKeyDictionary[Engine, Home] = WeakKeyDictionary()


def home_of(cache: object) -> tuple[Engine, Home]:
    cache = getattr(cache, "cache", cache)  # Django's, if its backend is ours.
    if not isinstance(cache, Cache):
        raise ConfigError(f"give a cachelayer Cache first, not {type(cache).__name__}")
    return cache._engine, home_at(cache._engine)


def home_at(engine: Engine) -> Home:
    return _homes.get(engine) or _homes.setdefault(engine, Home(engine.clock))


def read_name(name: object, what: str) -> str:
    if not (isinstance(name, str) and name):
        raise ConfigError(f"{what} must be a string that isn't empty")
    return spelled(name) if ":" not in name else "#" + digest(str.__str__(name)).decode()


def read_on_outage(on_outage: str) -> str:
    reject_unknown([str(on_outage)], ("local", "open", "closed"), "on_outage")
    return on_outage


def spelled(subject: object) -> str:
    """Short, plain text stays readable on the server."""
    if not isinstance(subject, str | int | UUID) or isinstance(subject, bool):
        raise UncacheableArgument(
            f"a client or visitor is a string, an integer or a UUID, not {type(subject).__name__}"
        )
    text = str.__str__(subject) if isinstance(subject, str) else str(subject)
    return text if is_readable(text) else "#" + digest(text).decode()
