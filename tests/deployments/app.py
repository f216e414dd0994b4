"""The app that every server runs. Its database is a folder, and it uses the cache at import."""

import asyncio
import json
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cachelayer import Cache, WriteBehind
from cachelayer.traffic import FixedWindow, Lock, RateLimiter

FOLDER, URL = Path(os.environ["APP_FOLDER"]), os.environ["APP_URL"]
cache = Cache(URL, timeout=10)
limiter = RateLimiter(cache, "api", {"client": FixedWindow("5/365d")})
server_loop = None


def note(log, line):
    with (FOLDER / log).open("a") as file:
        file.write(f"{line}\n")


def wait_for(name):
    while not (FOLDER / name).exists():
        time.sleep(0.005)


def load(kind, key):
    if kind == "slow":
        note("loads", os.getpid())
        wait_for("end of the load")
    return (FOLDER / "price").read_text() if kind == "price" else f"{kind} {key}"


@cache.cached(600, tags=["{kind}"])
def read_blocking(kind, key):
    return load(kind, key)


@cache.cached(600, tags=["{kind}"])
async def read_async(kind, key):
    return await asyncio.to_thread(load, kind, key)


def read(kind, key=0):
    if server_loop:
        return asyncio.run_coroutine_threadsafe(read_async(kind, key), server_loop).result()
    return read_blocking(kind, key)


def save(values):
    for key in values:
        note("saved", key)


journal = f"sqlite:///{FOLDER}/journal"
rows = WriteBehind(cache, "rows", load=lambda key: None, save_many=save, ttl=60, journal=journal)


def at_once(function, arguments):
    with ThreadPoolExecutor(len(arguments)) as pool:
        return list(pool.map(function, arguments))


def profiles():
    """More callers than there are connections."""
    return at_once(lambda user: read("user", user), range(50))


def price():
    before = cache.stats().local_hits
    return read("price"), cache.stats().local_hits > before


def slow():
    note("callers", os.getpid())
    return at_once(lambda _: read("slow"), range(5))


def invalidate():
    return cache.invalidate_tags("price", wait=True)


def limit():
    return sum(at_once(lambda _: limiter.hit({"client": "one"}).allowed, range(5)))


def count():
    def add_one(_):
        with Lock(cache, "count"):
            before = int((FOLDER / "count").read_text())
            time.sleep(0.002)
            (FOLDER / "count").write_text(str(before + 1))

    at_once(add_one, range(3))


def write():
    at_once(lambda number: rows.put(f"{os.getpid()}.{number}", 1), range(3))
    return rows.flush()


def errors():
    return cache.stats().errors


def threads_at_import():
    return THREADS_AT_IMPORT


def take_part(round, action):
    """Act once in this worker, and stay busy until the round ends, so that another worker has to come."""
    if (FOLDER / round / "end").exists():
        return
    claim = FOLDER / round / str(os.getpid())
    try:
        claim.mkdir()
    except FileExistsError:
        return
    try:
        result = globals()[action]()
    except Exception as error:
        result = repr(error)
    (claim / "draft").write_text(json.dumps(result))
    (claim / "draft").rename(claim / "result")
    wait_for(f"{round}/end")


def wsgi(environ, start_response):
    take_part(*environ["PATH_INFO"].split("/")[1:])
    start_response("204 No Content", [])
    return []


async def asgi(scope, receive, send):
    global server_loop
    server_loop = asyncio.get_running_loop()
    await asyncio.to_thread(take_part, *scope["path"].split("/")[1:])
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


read("user", 20), read("price"), rows.get("key")
THREADS_AT_IMPORT = threading.active_count()
