"""What code that was written for `functools.lru_cache` calls."""

from collections.abc import Callable
from typing import Any, NamedTuple

from cachelayer.backend import run
from cachelayer.core.engine import Engine
from cachelayer.core.invalidation import invalidate
from cachelayer.core.stats import sum_up
from cachelayer.local.entries import Source


class CacheInfo(NamedTuple):
    """What `cache_info()` returns. `maxsize` is the `local_entries` of the whole cache."""

    hits: int
    misses: int
    maxsize: int
    currsize: int


def lru_interface(engine: Engine, source: Source, name: bytes) -> dict[str, Callable[..., Any]]:
    cleared_at = 0, 0

    def totals() -> CacheInfo:
        stats = sum_up([source])
        hits = stats.local_hits + stats.shared_hits + stats.coalesced + stats.stale_served
        return CacheInfo(hits, stats.loads, engine.settings.local_entries, stats.local_entries)

    def cache_info() -> CacheInfo:
        """This process's calls since `cache_clear`, and its local entries."""
        info = totals()  # A fork starts the counts anew.
        hits, misses = max(0, info.hits - cleared_at[0]), max(0, info.misses - cleared_at[1])
        return info._replace(hits=hits, misses=misses)

    def cache_clear() -> None:
        """Invalidate every call. It blocks for an async function too, since no caller would await it."""
        nonlocal cleared_at
        run(invalidate(engine, engine.blocking, [name]))
        cleared_at = totals()[:2]

    def cache_parameters() -> dict[str, Any]:
        return {"maxsize": engine.settings.local_entries, "typed": True}

    return {"cache_info": cache_info, "cache_clear": cache_clear, "cache_parameters": cache_parameters}
