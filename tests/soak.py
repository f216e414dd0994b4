"""`make soak`: every feature at once on Redis, for ten minutes. Nothing may grow once it has filled up."""

import asyncio
import gc
import os
import random
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from flask import Flask

from cachelayer import Cache, LockTimeout, WriteBehind, WriteThrough
from cachelayer.admin.service import Admin
from cachelayer.traffic import Lock, RateLimiter, SlidingLog, TokenBucket, WaitingRoom
from cachelayer.web.flask import cached_view, rate_limit
from tests.support.servers import RedisServer

SAMPLES = 10
_SLACK = {
    "Python blocks": 1.1,
    "Memory, MB": 1.1,
    "Threads": 1.5,
    "Files and sockets": 1.5,
    "Server keys": 1.5,
}


def operations(cache, table):
    """Each takes a number that is mostly new, so that every table is pushed to its bound."""
    row = cache.cached("2s", tags=["row:{n}"], refresh_ahead=0.5, stale_if_error="1s")(lambda n: {"n": [n]})
    rows = cache.cached_batch("2s")(lambda ids: dict.fromkeys(ids, "row"))
    through = WriteThrough(cache, "through", load=str, save=lambda key, value: None, ttl="2s")
    limiter = RateLimiter(cache, "api", {"ip": TokenBucket("5/s"), "site": SlidingLog("300/s")})
    room, app = WaitingRoom(cache, "room", capacity=20, session=1, patience=1), Flask(__name__)
    app.get("/<int:n>")(rate_limit(cache, "100/s")(cached_view(cache, "2s")(lambda n: "page " * 2000)))

    def lock(n):
        with suppress(LockTimeout), Lock(cache, f"job {n % 5}", timeout=0):
            pass

    return [
        *[row] * 10,
        lambda n: rows(list(range(n, n + 5))),
        lambda n: cache.set(n, [n], "2s", tags=[f"row:{n}"]),
        lambda n: cache.invalidate_tags(f"row:{n}", wait=n % 50 == 0),
        lambda n: through.put(n, n),
        lambda n: table.put(n, n),
        lambda n: limiter.hit({"ip": n, "site": "all"}),
        lambda n: app.test_client().get(f"/{n}?x={n}", headers={f"X-{n % 5000}": "1"}).close(),
        room.enter,
        lock,
    ]


def measure(server):
    gc.collect()
    with open("/proc/self/statm") as pages:
        megabytes = int(pages.read().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6
    figures = sys.getallocatedblocks(), megabytes, threading.active_count(), len(os.listdir("/proc/self/fd"))
    return dict(zip(_SLACK, (*figures, server.client.dbsize()), strict=True))


def main(seconds=600):
    stopping, samples, done = threading.Event(), [], [0] * 4

    def some_number():
        return random.choice([random.randrange(50), random.randrange(10**9)])

    def work(index):
        while not stopping.wait(0.001):
            random.choice(choices)(some_number())
            done[index] += 1

    async def on_a_new_loop():
        await asyncio.gather(*[cache.aio.get_or_load(some_number(), list, "2s") for _ in range(20)])
        done[3] += 20

    def loops():
        while not stopping.wait(0.05):
            asyncio.run(on_a_new_loop())

    with (
        RedisServer() as server,
        tempfile.TemporaryDirectory() as directory,
        Cache(server.url, local_entries=2000, timeout=5) as cache,
        WriteBehind(
            cache, "behind", load=str, save_many=len, ttl="2s", journal=f"sqlite:///{directory}/j"
        ) as table,
        ThreadPoolExecutor(4) as pool,
    ):
        choices = operations(cache, table)
        running = [*(pool.submit(work, index) for index in range(3)), pool.submit(loops)]
        print("| Seconds | Operations |", *(f"{name} |" for name in _SLACK), "\n|" + "---|" * 7)
        for sample in range(1, SAMPLES + 1):
            time.sleep(float(seconds) / SAMPLES)
            Admin(cache).state()
            samples.append(measure(server))
            figures = sample * float(seconds) / SAMPLES, sum(done), *samples[-1].values()
            print("|", *(f"{figure:,.0f} |" for figure in figures), flush=True)
        stopping.set()
        for each in running:
            each.result()
    early, late = samples[2 : SAMPLES // 2], samples[-3:]
    grown = [
        name
        for name, slack in _SLACK.items()
        if min(s[name] for s in late) > slack * max(s[name] for s in early)
    ]
    left = [thread.name for thread in threading.enumerate() if thread is not threading.main_thread()]
    print(f"Grew: {grown or 'nothing'}. Threads after closing: {left or 'none'}.")
    return bool(grown or left)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
