"""Hits a second through real servers, by wrk. The servers take turns, so that all meet the same noise."""

import re
import subprocess
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from benchmarks.site.pages import BROWSER, HIT, PAGE
from benchmarks.site.servers import gunicorn, uvicorn
from benchmarks.timing import heading, row
from tests.support.web_servers import fetch, nginx

ROUNDS, ROUND_SECONDS, CONNECTIONS, THREADS = 5, 1, 32, 4
PATH = "/news"
_OURS = "cache-status", HIT
_NGINX_CACHE = "proxy_cache_path pages keys_zone=pages:1m;"
_NGINX_SITE = """access_log off; keepalive_requests 1000000; location / {{
    proxy_pass {}; proxy_cache pages; proxy_cache_valid 10m; add_header X-Cache $upstream_cache_status; }}"""


def requests_a_second(server, path):
    headers = [f"--header={name}: {value}" for name, value in BROWSER.items()]
    command = ["wrk", "-t1", f"-c{CONNECTIONS}", f"-d{ROUND_SECONDS}s", *headers, server.url + path]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in report, report
    return float(re.search(r"Requests/sec:\s*([\d.]+)", report)[1])


def main(redis):
    with ExitStack() as stack:
        directory, targets = Path(stack.enter_context(TemporaryDirectory())), {}
        directory.chmod(0o755)  # nginx's worker may run as another user.

        def add(name, server, hit=None, path=PATH):
            """`hit` is the header and the value that show a hit."""
            targets[name] = stack.enter_context(server), path
            page = [fetch(server, path, BROWSER) for _ in range(3)][-1]
            assert (page.status, page.text) == (200, PAGE.decode()), (name, page.status)
            assert not hit or page.headers[hit[0]] == hit[1], (name, str(page.headers))
            return server

        def wagtail(factory):
            return gunicorn(redis, f"wagtail_site:{factory}", THREADS, f"SITE_DATABASE={directory / factory}")

        add("asgi", uvicorn(redis, "apps:served_asgi"), _OURS)
        origin = add("bare asgi", uvicorn(redis, "apps:served_bare_asgi"))
        add("nginx", nginx(directory, _NGINX_SITE.format(origin.url), _NGINX_CACHE), ("x-cache", "HIT"))
        add("wsgi", gunicorn(redis, "apps:served_wsgi", THREADS), _OURS)
        add("bare wsgi", gunicorn(redis, "apps:served_bare_wsgi", THREADS))
        add("wagtail", wagtail("served_with_ours"), _OURS, f"{PATH}/")
        add("wagtail-cache", wagtail("served_with_wagtail_cache"), ("x-wagtail-cache", "hit"), f"{PATH}/")
        rounds = [{name: requests_a_second(*each) for name, each in targets.items()} for _ in range(ROUNDS)]

    heading(
        "`CacheMiddleware`, one worker", "Peer", "Ours, requests/s", "Peer, requests/s", "Ratio", "Target"
    )
    for title, ours, peer_name, peer, target in (
        ("uvicorn, FastAPI", "asgi", "a bare ASGI app", "bare asgi", 0.8),
        ("gunicorn, Flask", "wsgi", "a bare WSGI app", "bare wsgi", 0.8),
        ("gunicorn, Wagtail", "wagtail", "wagtail-cache", "wagtail-cache", 2),
        ("uvicorn, FastAPI", "asgi", "nginx's `proxy_cache`", "nginx", None),
    ):
        ratio = median(rates[ours] / rates[peer] for rates in rounds)
        medians = (f"{median(rates[name] for rates in rounds):,.0f}" for name in (ours, peer))
        verdict = "" if target is None else f"{target:g}x {'met' if ratio >= target else 'MISSED'}"
        row(title, peer_name, *medians, f"{ratio:.2f}x", verdict)
