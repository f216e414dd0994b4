"""Calls that come at awkward moments: from the collector, a signal's handler, a log handler, or at exit."""

import asyncio
import logging
import threading

import pytest

from cachelayer import Cache
from cachelayer_conformance.races import PATIENCE, eventually, start
from tests.runtime.test_processes import python
from tests.support.servers import free_port


def interrupt(monkeypatch, owner, method, interruption):
    """Run `interruption` once, in the thread that next calls the method."""
    original = getattr(owner, method)

    def interrupted(*arguments):
        monkeypatch.setattr(owner, method, original)
        interruption()
        return original(*arguments)

    monkeypatch.setattr(owner, method, interrupted)


def test_an_invalidation_in_the_midst_of_keeping_a_copy(open_cache, url, monkeypatch):
    cache = open_cache(url)
    cache.set("other", 1, 60)

    def delete():
        cache.delete_many(["key", "other"])
        assert cache.get("other") is None

    interrupt(monkeypatch, cache._engine.local.segments, "add", delete)
    assert start(cache.get_or_load, "key", lambda: "old", 60).result(PATIENCE) == "old"
    assert cache.get_many(["key", "other"]) == {}


def test_closing_in_the_midst_of_keeping_a_copy(open_cache, shared_redis, monkeypatch):
    cache, other = open_cache(shared_redis.url, timeout=0.25), open_cache(shared_redis.url)
    local = cache._engine.local

    def close():
        heard = threading.Event()
        interrupt(monkeypatch, local, "invalidate", heard.set)
        other.delete("other")
        assert heard.wait(PATIENCE)  # So the listener waits for this thread.
        cache.close()

    interrupt(monkeypatch, local.segments, "add", close)
    assert start(cache.get_or_load, "key", lambda: 1, 60).result(PATIENCE) == 1
    assert cache.stats().local_entries == 0


def test_a_load_that_begins_in_the_midst_of_an_invalidation(open_cache, origin, monkeypatch, clock):
    cache = open_cache(f"redis://127.0.0.1:{free_port()}", clock=clock)
    row = cache.cached(60, name="row", tags=["tag"])(lambda: origin.read())
    page, loads = cache.cached(60, name="page")(lambda: row()), []

    def begin_a_load():
        loads.append(start(page))
        eventually(lambda: row.stats().local_hits)

    row()
    origin.value = "new"
    interrupt(monkeypatch, cache._engine.local, "_remove", begin_a_load)
    cache.invalidate_tags("tag")
    assert (loads[0].result(PATIENCE), page()) == ("old", "new")


def test_a_log_handler_that_uses_the_cache(open_cache, server, cleanup):
    cache, handler, seen = open_cache(server.url, timeout=0.1), logging.Handler(), []
    handler.emit = lambda record: seen.append((bool(cache._engine.shared.health.down), cache.get("throttle")))
    cache.get("warm up")
    logging.getLogger("cachelayer").addHandler(handler)
    cleanup.callback(logging.getLogger("cachelayer").removeHandler, handler)
    server.freeze()
    assert eventually(lambda: seen) == [(True, None)]


async def test_closing_lets_commands_under_way_end(open_cache, server):
    def channel():
        return store._transport._channels[asyncio.get_running_loop()][0]

    cache = open_cache(server.url)
    store = cache._engine.shared._stores[cache._engine.asyncio]
    await cache.aio.get("warm up")
    server.freeze()
    deleting = asyncio.create_task(cache.aio.delete("key"))
    await asyncio.sleep(0)
    draining = channel()
    store.close()
    later = asyncio.create_task(cache.aio.get("key"))
    await asyncio.sleep(0)
    assert channel() is not draining
    server.thaw()
    assert (await deleting, await later, draining.closed) == (True, None, True)


async def test_a_load_cancelled_during_an_outage_gives_up_its_lease(open_cache, server):
    cache, began = open_cache(server.url, timeout=0.2), asyncio.Event()

    @cache.cached(60, ignore=["borrowed"])
    async def hang(borrowed):
        began.set()
        await asyncio.Event().wait()

    loading = asyncio.create_task(hang(None))
    await began.wait()
    server.freeze()
    await asyncio.to_thread(eventually, lambda: cache._engine.shared.health.down)
    loading.cancel()
    await asyncio.wait([loading])
    server.thaw()
    assert cache._engine.shared.leases._held == {}


@pytest.mark.parametrize("before_the_import", [True, False])
def test_an_exit_handler_can_use_and_close_a_cache(shared_redis, namespace, before_the_import):
    program = f"""
import atexit, sys
def at_exit():
    with cache:
        print(cache.delete("key"))
{"" if before_the_import else "import cachelayer.cache"}
atexit.register(at_exit)
import cachelayer
cache = cachelayer.Cache(sys.argv[1], namespace=sys.argv[2], timeout=30)
cache.set("key", 1, 60)
"""
    assert python(program, shared_redis.url, namespace).stdout == "True\n"
    with Cache(shared_redis.url, namespace=namespace) as cache:
        assert cache.get("key") is None


def test_a_loop_that_outlives_the_main_thread(shared_memcached, namespace):
    program = """
import asyncio, sys, threading, cachelayer
cache = cachelayer.Cache(sys.argv[1], namespace=sys.argv[2], timeout=5, local_entries=0)
cache.set("key", 1, 60)
async def late():
    threading.main_thread().join()
    while not sys.modules["concurrent.futures.thread"]._shutdown:
        await asyncio.sleep(0.001)
    print(await cache.aio.get("key"), await cache.aio.delete("key"), await cache.aio.close())
threading.Thread(target=asyncio.run, args=(late(),)).start()
"""
    assert python(program, shared_memcached.url, namespace).stdout == "1 True None\n"
