"""A connection that the server closed while nobody was looking is no outage."""

import asyncio
import os
import signal
import subprocess
import sys
import time

import pytest

from cachelayer import Counter, WriteBehind
from cachelayer.backend import idle
from cachelayer.traffic import FixedWindow, Lock, RateLimiter
from cachelayer_conformance.races import PATIENCE, eventually
from tests.support.servers import MemcachedServer, RedisServer


def connections(nodes):
    return {(node, client["id"]) for node in nodes for client in node.client.client_list("normal")}


@pytest.fixture(params=["redis", "tls", "sentinel", "cluster"])
def deployment(request):
    """A URL, and the nodes behind it."""
    found = request.getfixturevalue("tls_redis" if request.param == "tls" else f"shared_{request.param}")
    return found.url, getattr(found, "nodes", None) or [getattr(found, "primary", found)]


def test_while_the_event_loop_stands_still(open_cache, deployment, caplog):
    url, nodes = deployment
    cache, saved = open_cache(url, local_entries=0), {}
    limiter = RateLimiter(cache, "api", {"client": FixedWindow("2/365d")})
    counter, lock = Counter(cache, "views"), Lock(cache, "job")
    rows = WriteBehind(
        cache, "rows", load=saved.get, save_many=saved.update, ttl=60, accept_loss=True, background=False
    )
    cache.set("key", "old", 60)
    others = connections(nodes)

    with asyncio.Runner() as runner:

        def after_a_pause(operation):
            for node, number in connections(nodes) - others:
                node.client.client_kill_filter(_id=number)
            time.sleep(idle.CHECK_AFTER)
            return runner.run(operation)

        hits = [after_a_pause(limiter.aio.hit({"client": "one"})) for _ in range(3)]
        assert [(hit.allowed, hit.remaining) for hit in hits] == [(True, 1), (True, 0), (False, 0)]
        for number in range(2):  # The first opens the connections that the second finds closed.
            assert after_a_pause(cache.aio.set("key", number, 60))
            assert after_a_pause(cache.aio.get("key")) == number
            after_a_pause(counter.aio.add(1))
            after_a_pause(after_a_pause(lock.aio.acquire(0)).aio.release())
            assert after_a_pause(rows.aio.put(number, 1))
        assert after_a_pause(counter.aio.value()) == after_a_pause(rows.aio.backlog()).writes == 2
        runner.run(rows.aio.close())
    assert (cache.stats().errors, caplog.text) == (0, "")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows the end behind unread replies")
def test_with_a_reply_still_unread(open_cache, server):
    cache = open_cache(server.url, local_entries=0)
    cache.set("key", 1, 60)
    counter, others = Counter(cache, "views"), connections([server])

    async def leave_a_reply():
        await counter.aio.add(1)
        return asyncio.create_task(counter.aio.add(1))

    with asyncio.Runner() as runner:
        left = runner.run(leave_a_reply())
        eventually(lambda: counter.value() == 2)
        for _, number in connections([server]) - others:
            server.client.client_kill_filter(_id=number)
        time.sleep(idle.CHECK_AFTER)
        assert runner.run(counter.aio.value()) == 2
        runner.run(asyncio.wait_for(left, PATIENCE))
    assert cache.stats().errors == 0


def test_one_that_was_idle_for_long_is_not_trusted(connect, server, monkeypatch):
    cache = connect(server.url, local_entries=0)
    cache.set("key", 1, 60)
    before = {number for _, number in connections([server])}
    monkeypatch.setattr(idle, "REPLACE_AFTER", idle.CHECK_AFTER)
    time.sleep(2 * idle.CHECK_AFTER)
    assert cache.get("key") == 1
    (reader,) = [client["id"] for client in server.client.client_list() if client["cmd"] == "mget"]
    assert reader not in before


FROZEN = """
import asyncio, os, signal, sys
from cachelayer import Cache
from cachelayer.traffic import FixedWindow, RateLimiter

caches = [Cache(url, timeout=20) for url in sys.argv[1:]]
limiters = [RateLimiter(cache, "api", {"client": FixedWindow("2/365d")}) for cache in caches]
with asyncio.Runner() as runner:

    def hits():
        client = {"client": "one"}
        awaited = [runner.run(each.aio.hit(client)).allowed for each in limiters]
        return awaited + [each.hit(client).allowed for each in limiters]

    assert hits() == [True] * 4
    os.kill(os.getpid(), signal.SIGSTOP)
    assert hits() == [False] * 4
assert [cache.stats().errors for cache in caches] == [0, 0]
"""


def test_while_the_whole_process_is_frozen():
    with RedisServer("--timeout", 1) as redis, MemcachedServer("-o", "idle_timeout=1") as memcached:
        command = [sys.executable, "-c", FROZEN, redis.url, f"memcached://{memcached.address}"]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as program:
            try:
                assert os.WIFSTOPPED(os.waitpid(program.pid, os.WUNTRACED)[1])
                eventually(
                    lambda: len(connections([redis])) == memcached.client.stats()[b"curr_connections"] == 1
                )
            finally:
                program.send_signal(signal.SIGCONT)
            assert (program.communicate(timeout=PATIENCE)[1], program.returncode) == ("", 0)
