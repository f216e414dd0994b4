"""What a cache has done in this process."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from cachelayer.local.entries import Entry, Source
from cachelayer.local.hot_keys import HotKeys


@dataclass(frozen=True)
class Stats:
    """What this process has done with a cache or with one cached function, as `stats()` returns it."""

    local_hits: int
    """Reads that the local tier answered."""
    shared_hits: int
    """Reads that the shared tier answered."""
    loads: int
    """Runs of a loader."""
    coalesced: int
    """Calls that waited for another caller's look-up or load, and shared its outcome."""
    stale_served: int
    """Expired values that were served."""
    errors: int
    """Loads that failed. For a whole cache, failed server operations too."""
    local_entries: int
    """The entries that the local tier holds now."""
    local_bytes: int
    """The memory that those entries take."""
    load_seconds: float = field(default=0, repr=False)
    """The time that all the loads took."""
    results: int = field(default=0, repr=False)
    """How many values the loads gave to be stored."""
    result_bytes: int = field(default=0, repr=False)
    """The total size of those values, as stored."""
    largest_result: int = field(default=0, repr=False)
    """The size of the largest of those values, as stored."""
    bypassed: Mapping[str, int] = field(default_factory=dict, repr=False)
    """How many results and responses were not stored, by reason."""
    functions: Mapping[str, "Stats"] = field(default_factory=dict, repr=False)
    """For a whole cache, the same figures for each cached function, by name."""
    hot_keys: tuple[tuple[str, int], ...] = field(default=(), repr=False)
    """For a whole cache, the ten most read keys, each with an estimate of its recent reads."""


def collect(sources: list[Source], by_key: Source, hot: HotKeys, server_errors: int) -> Stats:
    """For a whole cache, from the sources of its functions and of its keys."""
    by_name = defaultdict(list)
    for source in sources:
        by_name[source.name].append(source)
    functions = {name: sum_up(group) for name, group in by_name.items()}
    sources = [*sources, by_key]
    total, hot_keys = sum_up(sources), hot.hottest(_entries(sources))
    return replace(total, errors=total.errors + server_errors, functions=functions, hot_keys=hot_keys)


def _entries(sources: list[Source]) -> list[Entry]:
    return [entry for source in sources for entry in list(source.table.values())]


def sum_up(sources: list[Source]) -> Stats:
    entries = _entries(sources)
    return Stats(
        local_hits=sum(source.retired_hits for source in sources) + sum(entry.hits for entry in entries),
        shared_hits=sum(source.shared_hits for source in sources),
        loads=sum(source.loads for source in sources),
        coalesced=sum(source.coalesced for source in sources),
        stale_served=sum(source.stale_served for source in sources),
        errors=sum(source.errors for source in sources),
        local_entries=len(entries),
        local_bytes=sum(source.local_bytes for source in sources),
        load_seconds=sum(source.load_seconds for source in sources),
        results=sum(source.results for source in sources),
        result_bytes=sum(source.result_bytes for source in sources),
        largest_result=max((source.largest_result for source in sources), default=0),
        bypassed=dict(sum((Counter(dict(source.bypassed)) for source in sources), Counter())),
    )
