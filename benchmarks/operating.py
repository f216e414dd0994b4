"""What the operators' tools cost, and a crawl of the example site."""

import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from unittest.mock import patch
from uuid import uuid4

from prometheus_client import CollectorRegistry, generate_latest

from benchmarks.timing import compare, heading, row
from cachelayer import Cache
from cachelayer.admin.prometheus import CacheCollector
from tests.support.web_servers import EXAMPLE, fetch, gunicorn


def help_seconds():
    began = time.perf_counter()
    subprocess.run(
        [Path(sys.executable).with_name("cachelayer"), "--help"], stdout=subprocess.DEVNULL, check=True
    )
    return time.perf_counter() - began


def crawl(url):
    def visit(number):
        parts = ["tab=category", f"utm_source=s{number}", f"sessionid={number}"]
        random.Random(number).shuffle(parts)
        page = fetch(site, f"/agency/{number % 20 + 1}?{'&'.join(parts)}", {"User-Agent": f"bot {number}"})
        return page.headers["cache-status"] == "cachelayer; fwd=miss"

    def megabytes():
        workers = subprocess.check_output(["pgrep", "-P", str(site.process.pid)], text=True).split()
        return (
            sum(map(int, subprocess.check_output(["ps", "-o", "rss=", "-p", ",".join(workers)]).split()))
            / 1000
        )

    heading("A crawl of 20 pages, two workers", "Renders so far", "Workers' memory, MB")
    with (
        tempfile.TemporaryDirectory() as directory,
        patch.dict(os.environ, CACHELAYER_URL=url, DASHBOARD_DATABASE=f"{directory}/db"),
        gunicorn("dashboard:app", "--chdir", EXAMPLE, "--threads", 4, "--preload") as site,
        ThreadPoolExecutor(8) as pool,
    ):
        renders = 0
        for start, end in ((0, 1000), (1000, 5000), (5000, 20_000)):
            renders += sum(pool.map(visit, range(start, end)))
            row(f"{end:,} URLs", renders, f"{megabytes():.1f}")


def main(server):
    crawl(server.url)
    heading("Operating")
    with (
        Cache(server.url, namespace=uuid4().hex) as watched,
        Cache(server.url, namespace=uuid4().hex) as plain,
    ):
        (registry := CollectorRegistry()).register(CacheCollector(watched))
        names = {"on": watched.cached(600)(lambda n: n), "off": plain.cached(600)(lambda n: n)}
        generate_latest(registry)
        compare("Local hit with metrics on", "metrics off", "on(1)", "off(1)", names)
        watched.set_many(dict.fromkeys(range(50_000), 1), 600)
        began = time.perf_counter()
        generate_latest(registry)
        scrape = time.perf_counter() - began
    row("A scrape, with 50,000 local entries", "", f"{1e6 * scrape:,.0f}", "", "", "")
    start = median(help_seconds() for _ in range(9))
    row(
        "`cachelayer --help`",
        "",
        f"{1e6 * start:,.0f}",
        "",
        "",
        f"150 ms {'met' if start < 0.15 else 'MISSED'}",
    )
