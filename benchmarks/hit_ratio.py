"""The local tier's hit ratio at 1,000 entries. $TRACES names a folder with the cache2k project's traces."""

import lzma
import os
import random
import struct
from itertools import accumulate, count
from pathlib import Path

import cachetools
import theine

from benchmarks.timing import heading, row
from cachelayer import Cache

ENTRIES, REQUESTS = 1000, 150_000


def workloads():
    chance = random.Random(1)
    weights = list(accumulate(1 / rank**0.9 for rank in range(1, 50_001)))
    yield "generated, Zipf 0.9", chance.choices(range(50_000), cum_weights=weights, k=REQUESTS // 2)
    for name in ("web07", "orm-busy"):
        path = Path(os.environ.get("TRACES", "traces"), f"{name}.trace.xz")
        if path.exists():
            with lzma.open(path) as trace:
                yield name, [key for (key,) in struct.iter_unpack(">i", trace.read(4 * REQUESTS))]
        else:
            row(f"{name}: not run, as TRACES names no folder with {path.name}", "", "", "", "")


def hit_ratio(is_hit, keys, crawled):
    """After each request come `crawled` one-time keys, which aren't counted."""
    hits, one_time = 0, count(2**40)
    for key in keys:
        hits += is_hit(key)
        for _ in range(crawled):
            is_hit(next(one_time))
    return hits / len(keys)


def ours():
    page = Cache("memory://", local_entries=ENTRIES, local_bytes="4MB").cached(3600)(lambda key: 1)
    return lambda key: (page.explain(key).local_ttl is not None, page(key))[0]


def lru():
    table = cachetools.LRUCache(ENTRIES)
    return lambda key: table.get(key) or not table.setdefault(key, 1)


def tiny_lfu():
    table = theine.Cache(ENTRIES)
    return lambda key: table.get(key)[1] or bool(table.set(key, 1))


def main(server):
    heading("Hit ratio at 1,000 entries", "Ours", "Plain LRU", "theine", "Ours / LRU")
    for name, keys in workloads():
        for crawled in (0, 3):
            ratios = [hit_ratio(make(), keys, crawled) for make in (ours, lru, tiny_lfu)]
            row(
                name + ", under a crawler" * bool(crawled),
                *(f"{r:.1%}" for r in ratios),
                f"{ratios[0] / ratios[1]:.2f}x",
            )
