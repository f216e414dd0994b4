"""The store's operations as Redis commands. lua/shared/prelude.lua describes the keys."""

from cachelayer.backend import Store
from cachelayer_redis.store.counters import RedisCounters
from cachelayer_redis.store.leases import RedisLeases
from cachelayer_redis.store.log import RedisLog


class RedisStore(RedisLeases, RedisCounters, RedisLog, Store):
    """A store on one primary, where each operation is atomic."""
