"""What it costs an entry to follow the keys that it read, and a process to fingerprint its app."""

import subprocess
import sys
import time
from functools import partial
from timeit import repeat
from uuid import uuid4

from benchmarks.timing import heading, row
from cachelayer import Cache

FINGERPRINT = """
import time, django.shortcuts, cachelayer
cache, began = cachelayer.Cache("memory://"), time.perf_counter()
cache.cached(60)(django.shortcuts.render)
print(time.perf_counter() - began)
"""


def count_keys(cache, count):
    return len(cache.get_many(range(count)))


def seconds_for_a_hit(cache):
    return min(repeat(partial(cache.get, "total"), number=20)) / 20


def main(server):
    heading("Keys that an entry read", "Miss and fill, ms", "Redis hit, µs", "Local hit, µs")
    for count in (1, 100, 10_000):
        namespace = uuid4().hex
        with (
            Cache(server.url, namespace=namespace, timeout=5) as cache,
            Cache(server.url, namespace=namespace, timeout=5, local_entries=0) as shared,
        ):
            cache.set_many(dict.fromkeys(range(count), 1), 600)
            began = time.perf_counter()
            cache.get_or_load("total", partial(count_keys, cache, count), 600)
            miss = time.perf_counter() - began
            assert shared.get("total") == count
            shared_hit, local_hit = seconds_for_a_hit(shared), seconds_for_a_hit(cache)
        row(f"{count:,}", f"{1e3 * miss:,.1f}", f"{1e6 * shared_hit:,.0f}", f"{1e6 * local_hit:.1f}")
    heading("The release of", "Seconds")
    seconds = min(float(subprocess.check_output([sys.executable, "-c", FINGERPRINT])) for _ in range(3))
    row("Django's own package, as if it were the app", f"{seconds:.2f}")
