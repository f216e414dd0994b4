"""Batches, write-behind, refresh-ahead and load limits."""

import asyncio
import gc
import tempfile
import time
import tracemalloc
from itertools import count
from pathlib import Path

import redis

from benchmarks.samples import SMALL
from benchmarks.shared import dogpile_region
from benchmarks.timing import compare, heading, row, runner
from cachelayer import Cache, Overloaded, WriteBehind, WriteThrough
from tests.support.kills import connect
from tests.support.servers import RedisServer


def main(server):
    batches(server)
    writes()
    drain()
    shielding(server)


def batches(server):
    def pages(ids):
        return dict.fromkeys(ids, SMALL)

    def page(number):
        return SMALL

    cache, new = Cache(server.url, namespace="batch", local_entries=0), count(10**6, 100)
    names = {
        "pages": cache.cached_batch(600)(pages),
        "tagged": cache.cached_batch(600, tags=["page:{id}"], name="tagged")(pages),
        "local": Cache(server.url, namespace="batch").cached_batch(600)(pages),
        "ahead": cache.cached(600, refresh_ahead=0.8)(page),
        "dogpile": dogpile_region(server.port).cache_on_arguments()(page),
        "many": dogpile_region(server.port).cache_multi_on_arguments("many")(lambda *ids: [SMALL] * len(ids)),
        "ids": list(range(100)),
        "thousand": list(range(1000)),
        "new": lambda: list(range(first := next(new), first + 100)),
    }
    heading("Batches and refresh-ahead")
    compare("100 shared hits", "100 dogpile.cache calls", "pages(ids)", "[*map(dogpile, ids)]", names, 5)
    compare("the same, with tags", "100 dogpile.cache calls", "tagged(ids)", "[*map(dogpile, ids)]", names, 5)
    compare("100 shared hits", "dogpile.cache's batch", "pages(ids)", "many(*ids)", names)
    compare("1,000 shared hits", "dogpile.cache's batch", "pages(thousand)", "many(*thousand)", names)
    compare("100 local hits", "dogpile.cache's batch", "local(ids)", "many(*ids)", names)
    compare("100 misses", "dogpile.cache's batch", "pages(new())", "many(*new())", names)
    compare("a shared hit with `refresh_ahead`", "dogpile.cache", "ahead(7)", "dogpile(7)", names)


def writes():
    heading("Writes")
    for fsync in ("everysec", "always"):
        with (
            RedisServer("--appendonly", "yes", "--appendfsync", fsync) as server,
            Cache(server.url, timeout=5) as cache,
        ):
            hooks = {"load": str, "ttl": 600}
            names = {
                "behind": WriteBehind(cache, "behind", **hooks, save_many=len, background=False),
                "through": WriteThrough(cache, "through", **hooks, save=lambda key, value: None),
                "plain": redis.Redis(port=server.port),
                "new": count().__next__,
                "SMALL": SMALL,
            }
            peer, plain = "redis-py's `SET`", "plain.set(new(), b'small')"
            path = f"`WriteBehind.put`, `appendfsync {fsync}`"
            compare(path, peer, "behind.put(new(), SMALL)", plain, names, 0.67)
            if fsync == "everysec":
                compare(
                    "`WriteThrough.put`, without the save", peer, "through.put(new(), SMALL)", plain, names
                )


def drain():
    heading("Draining into SQLite", "Writes", "Put, µs each", "Drain, s", "Rows a second")
    with RedisServer("--appendonly", "yes") as server, Cache(server.url, timeout=5) as cache:
        for journal, sizes in (("Redis Stream", (10_000, 100_000)), ("SQLite file", (2_000, 20_000))):
            for size in sizes:
                with tempfile.TemporaryDirectory() as directory:
                    url = f"sqlite:///{directory}/journal" if journal == "SQLite file" else None
                    put, seconds = fill_and_drain(cache, url, Path(directory) / "database", size)
                row(
                    journal,
                    f"{size:,}",
                    f"{1e6 * put / size:.0f}",
                    f"{seconds:.2f}",
                    f"{size / seconds:,.0f}",
                )


def fill_and_drain(cache, journal, database, size):
    def save_many(values):
        with connect(database) as db, db:
            db.executemany("REPLACE INTO rows VALUES (?, ?)", values.items())

    with connect(database) as db:
        db.execute("CREATE TABLE rows (key INTEGER PRIMARY KEY, value)")
    with WriteBehind(
        cache, "rows", load=str, save_many=save_many, ttl=600, journal=journal, background=False
    ) as rows:
        began = time.perf_counter()
        for number in range(size):
            rows.put(number, "some text")
        filled = time.perf_counter()
        rows.flush()
        return filled - began, time.perf_counter() - filled


def shielding(server):
    cache = Cache(server.url, namespace="shielding")

    @cache.cached("1s", refresh_ahead=0.8)
    def rates():
        time.sleep(0.2)

    heading("A 200 ms loader, read every millisecond", "Loads", "Reads", "Slowest read, ms")
    rates()
    waits, end = [], time.monotonic() + 20
    while (began := time.monotonic()) < end:
        rates()
        waits.append(time.monotonic() - began)
        time.sleep(0.001)
    row(
        "20 TTLs of 1 s, `refresh_ahead=0.8`",
        rates.stats().loads,
        f"{len(waits):,}",
        f"{1000 * max(waits):.1f}",
    )

    heading(
        "1,000 keys at once, `max_concurrent=4`", "Peak loads", "Served", "`Overloaded`", "Heap after, kB"
    )
    tracemalloc.start()
    crawl = crawler(Cache(server.url, namespace="crawl", local_entries=100, timeout=5))
    for wave in range(1, 11):
        figures = runner.run(crawl(range(1000 * wave, 1000 * wave + 1000)))
        gc.collect()
        if wave in (2, 10):
            row(f"wave {wave}", *figures, tracemalloc.get_traced_memory()[0] // 1000)
    tracemalloc.stop()


def crawler(cache):
    running, peaks = set(), [0]

    @cache.cached(600, max_concurrent=4)
    async def page(number):
        running.add(number)
        peaks[0] = max(peaks[0], len(running))
        await asyncio.sleep(0.02)
        running.remove(number)

    async def crawl(numbers):
        answers = await asyncio.gather(*map(page, numbers), return_exceptions=True)
        return peaks[0], answers.count(None), sum(isinstance(answer, Overloaded) for answer in answers)

    return crawl
