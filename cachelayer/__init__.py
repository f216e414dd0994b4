"""A two-tier cache: one load per key across all processes, and invalidation that wins every race."""

from cachelayer.cache import AsyncCache, Cache
from cachelayer.core.codec import register_type
from cachelayer.core.loads import add_tags
from cachelayer.core.stats import Stats
from cachelayer.errors import (
    BackendUnavailable,
    CacheError,
    ConfigError,
    LoadTimeout,
    UncacheableArgument,
    UncacheableValue,
)
from cachelayer.strategies.cached import Explanation
from cachelayer.strategies.counter import Counter
from cachelayer.strategies.typed import Cached

__all__ = [
    "AsyncCache",
    "BackendUnavailable",
    "Cache",
    "CacheError",
    "Cached",
    "ConfigError",
    "Counter",
    "Explanation",
    "LoadTimeout",
    "Stats",
    "UncacheableArgument",
    "UncacheableValue",
    "add_tags",
    "register_type",
]
