"""Heap growth after ten times more one-time keys than fit, each with a tag of its own."""

import gc
import tracemalloc

from benchmarks.samples import plain_rows
from benchmarks.timing import heading, row
from cachelayer import Cache

LIMIT = 8 * 2**20
VALUES = {
    "a number": lambda n: n,
    "1 kB of text": lambda n: f"{n:1000}",
    "20 dict rows": lambda n: plain_rows(20),
}


def growth(url, name, make):
    with Cache(url, namespace="memory", local_bytes=LIMIT) as cache:
        page = cache.cached(60, tags=["page:{n}"], name=name)(make)
        page(0)
        tracemalloc.start()
        keys = 0
        while keys % 1000 or keys <= 10 * cache.stats().local_entries:
            page(keys := keys + 1)
        gc.collect()
        grown, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return f"{grown / LIMIT:.2f}x"


def main(server):
    heading("Heap growth / `local_bytes` (8 MiB)", "Redis", "memory://")
    for name, make in VALUES.items():
        row(name, *(growth(url, name, make) for url in (server.url, "memory://")))
