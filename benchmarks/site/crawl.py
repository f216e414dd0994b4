"""A browser opens uncached pages while a crawler keeps 200 connections busy with other uncached pages.

The crawler ignores `Retry-After`: after any answer it asks again at once. Each client has its own loopback
address, which Linux allows.
"""

import asyncio
import multiprocessing
import random
import re
import time
from itertools import count
from statistics import median

from benchmarks.site.apps import MAX_CONCURRENT, RENDER_SECONDS
from benchmarks.site.pages import BROWSER, CHROME
from benchmarks.site.servers import gunicorn, uvicorn
from benchmarks.timing import heading, row
from tests.support.web_servers import fetch

CONNECTIONS, THREADS, HEAD_START_SECONDS, PAGES = 200, 16, 2, 15
GOOGLEBOT = "Mozilla/5.0 (compatible; Googlebot/2.1; +http://www.google.com/bot.html)"
CRAWLERS = {
    "declared, 20 addresses": (GOOGLEBOT, 20),
    "disguised, 1 address": (CHROME, 1),
    "disguised, 20 addresses": (CHROME, 20),
}


def crawl(port, agent, addresses, served):
    numbers = count()

    async def connection(address):
        reader, writer = await asyncio.open_connection("127.0.0.1", port, local_addr=(address, 0))
        while True:
            request = (
                f"GET /crawled{next(numbers)} HTTP/1.1\r\nHost: example.org\r\nUser-Agent: {agent}\r\n\r\n"
            )
            writer.write(request.encode())
            head = await reader.readuntil(b"\r\n\r\n")
            length = re.search(rb"(?i)content-length: (\d+)", head)
            await (reader.readexactly(int(length[1])) if length else reader.readuntil(b"0\r\n\r\n"))
            served.value += head.startswith(b"HTTP/1.1 200")

    async def connections():
        await asyncio.gather(*[connection(f"127.0.1.{1 + n % addresses}") for n in range(CONNECTIONS)])

    asyncio.run(connections())


def browse(server):
    """Return the seconds that each page took, and how many were refused."""
    chance, seconds, refused = random.Random(0), [], 0
    for number in range(PAGES):
        time.sleep(chance.random() * RENDER_SECONDS)  # Otherwise it falls into step with the renders.
        began = time.perf_counter()
        refused += fetch(server, f"/browsed{number}", BROWSER, "127.0.0.2").status != 200
        seconds.append(time.perf_counter() - began)
    return seconds, refused


def measure(name, server, crawler):
    alone = []
    for number in range(3):
        began = time.perf_counter()
        assert fetch(server, f"/quiet{number}", BROWSER).status == 200
        alone.append(time.perf_counter() - began)
    context = multiprocessing.get_context("spawn")
    served = context.RawValue("q")
    process = context.Process(target=crawl, args=(server.port, *CRAWLERS[crawler], served))
    process.start()
    try:
        while not served.value and process.is_alive():
            time.sleep(0.05)
        time.sleep(HEAD_START_SECONDS)
        began, before = time.perf_counter(), served.value
        seconds, refused = browse(server)
        rate = (served.value - before) / (time.perf_counter() - began)
        assert process.is_alive(), "the crawler has failed"
    finally:
        process.kill()
        process.join()
    ratio = median(seconds) / median(alone)
    times = (f"{1000 * each:,.0f}" for each in (median(alone), median(seconds), max(seconds)))
    verdict = f"2x {'met' if ratio <= 2 and not refused else 'MISSED'}"
    row(f"{name}; {crawler}", *times, refused, f"{rate:.0f}", f"{ratio:.2f}x", verdict)


def main(redis):
    title = f"A browser under a crawl, `max_concurrent={MAX_CONCURRENT}`"
    heading(title, "No crawl, ms", "Median, ms", "Slowest, ms", "503s", "Crawled pages/s", "Ratio", "Target")
    for name, serve in (
        ("uvicorn", lambda: uvicorn(redis, "apps:served_slow_asgi")),
        (f"gunicorn, {THREADS} threads", lambda: gunicorn(redis, "apps:served_slow_wsgi", THREADS)),
    ):
        for crawler in CRAWLERS:
            with serve() as server:
                measure(name, server, crawler)
