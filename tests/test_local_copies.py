"""Promise 3: local copies follow invalidations, whatever happens to the bus."""

import time

import pytest

from cachelayer import BackendUnavailable
from tests.support.races import PATIENCE, caught_up, eventually, joiners, start

LONG_TRUST = {"max_staleness": 3600}


def test_the_very_first_fill_is_a_local_copy(cache):
    page = cache.cached(60)(lambda: "value")
    page(), page()
    assert (cache.stats().loads, cache.stats().local_hits) == (1, 1)


def test_the_echo_of_its_own_write_spares_a_process_its_copy(cache):
    cache.set("key", 1, 60)
    caught_up(cache, cache)
    assert (cache.get("key"), cache.stats().local_hits) == (1, 1)


def test_other_processes_follow(cache, other):
    cache.set("key", "old", 60)
    assert other.get("key") == "old"
    cache.set("key", "new", 60)
    eventually(lambda: other.get("key") == "new")


def test_with_wait_no_process_serves_the_old_value(cache, other):
    for version in range(100):
        assert other.get_or_load("key", lambda version=version: version, 60, tags=["tag"]) == version
        assert other.stats().local_entries == 1
        cache.invalidate_tags("tag", wait=True)


def test_a_message_arrives_without_a_heartbeat(connect, server, monkeypatch):
    monkeypatch.setattr("cachelayer.core.follower._LONGEST_BEAT", 3600)
    cache, other = connect(server.url), connect(server.url, **LONG_TRUST)
    cache.set("key", "old", 60)
    assert other.get("key") == "old"
    cache.delete("key")
    eventually(lambda: other.get("key") is None)


def test_heartbeats_make_up_for_lost_messages_and_replace_a_frozen_feed(connect, server, proxy):
    cache, other = connect(server.url), connect(proxy.url, timeout=1)
    cache.set_many({"key": "old", "bystander": 1}, 60)
    other.get_many(["key", "bystander"])
    proxy.drops_messages = True
    cache.delete("key", wait=True)
    assert other.get("key") is None
    assert other.stats().local_entries == 1
    eventually(lambda: sum(b"SUBSCRIBE" in request for request in proxy.requests) > 1)


def test_a_late_heartbeat_suspends_the_tier_and_a_good_one_restores_it(connect, proxy, clock, origin):
    cache = connect(proxy.url, clock=clock)
    page = cache.cached(60)(lambda: origin.read())
    page()
    heartbeat = proxy.hold(cache._engine.follower.leases.process)
    heartbeat.wait()
    clock.now += 0.99
    page()
    assert (cache.stats().local_hits, cache.stats().shared_hits) == (1, 0)
    clock.now += 0.02
    page()
    assert (cache.stats().local_hits, cache.stats().shared_hits) == (1, 1)
    heartbeat.release()
    eventually(lambda: page() and cache.stats().local_hits == 2)
    assert origin.loads == 1


@pytest.mark.parametrize("register", ["intact", "flushed"])
def test_wait_outlasts_the_trust_of_a_process_that_is_cut_off(connect, server, proxy, register):
    cache, other = connect(server.url), connect(proxy.url, timeout=0.2)
    cache.set("key", "old", 60)
    cache.delete("warm up", wait=True)
    assert other.get("key") == "old"
    proxy.drops_everything = True
    if register == "flushed":
        server.client.flushall()
    cache.delete("key", wait=True)
    assert other.get("key") is None


def test_wait_raises_if_the_server_is_gone(connect, server):
    cache = connect(server.url)
    cache.set("key", "old", 60)
    server.kill()
    with pytest.raises(BackendUnavailable):
        cache.delete("key", wait=True)
    assert cache.get("key") is None


def test_flushall_empties_local_tiers(connect, server):
    cache = connect(server.url)
    cache.set("key", "old", 60)
    server.client.flushall()
    eventually(lambda: cache.get("key") is None)


def test_a_reply_in_flight_is_neither_kept_nor_given_to_a_later_caller(
    open_cache, connect, server, proxy, origin
):
    writer, cache = open_cache(server.url), connect(proxy.url)
    writer.get_or_load("key", origin.read, 60)
    reply = proxy.hold(b"k:key")
    early = start(cache.get_or_load, "key", origin.read, 60)
    reply.wait()
    origin.value = "new"
    writer.delete("key", wait=True)
    late = start(cache.get_or_load, "key", origin.read, 60)
    eventually(lambda: joiners(cache) == 1)
    reply.release()
    assert (early.result(PATIENCE), late.result(PATIENCE), cache.get("key")) == ("old", "new", "new")


def test_a_copy_that_is_a_moment_behind_is_not_built_into_another_entry(connect, server, proxy, origin):
    writer, cache = connect(server.url), connect(proxy.url, **LONG_TRUST)
    inner = cache.cached(60, tags=["tag"])(lambda: origin.read())
    outer = cache.cached(60)(lambda: f"<{inner()}>")
    inner()
    heartbeat = proxy.hold(cache._engine.follower.leases.process)
    heartbeat.wait()  # Its thread now hears nothing.
    origin.value = "new"
    writer.invalidate_tags("tag")
    assert (inner(), outer()) == ("old", "<new>")
    heartbeat.release()


def test_a_local_copy_expires_with_the_shared_entry(connect, url, clock):
    """Redis has its own clock, so there the entry's age is whatever really passed."""
    writer, reader = connect(url, clock=clock), connect(url, clock=clock, **LONG_TRUST)
    define = [each.cached(60, name="page")(lambda: "value") for each in (writer, reader)]
    define[0]()
    stored = time.monotonic()
    eventually(lambda: time.monotonic() > stored + 0.05)
    clock.now += 0.05
    define[1]()
    assert 50 < define[1].explain().local_ttl < 59.96
    clock.now += 59.96
    define[1]()
    assert reader.stats().local_hits == 0


def test_a_half_second_ttl_expires_on_time(cache, other):
    began = time.monotonic()
    cache.set("key", 1, "500ms")
    stored = time.monotonic()
    while True:
        asked = time.monotonic()
        values = cache.get("key"), other.get("key")
        if values == (None, None):
            break
        assert asked < stored + 0.502
    assert time.monotonic() >= began + 0.5


def test_a_short_entry_does_not_shorten_a_tag_that_it_shares(connect, server, namespace):
    cache = connect(server.url, local_entries=0)
    cache.set("long", 1, 60, tags=["tag"])
    cache.set("short", 2, 0.05, tags=["tag"])
    assert server.client.pttl(f"{namespace}:#1:t:t:tag") > 60_000
    eventually(lambda: cache.get("short") is None)
    assert cache.get("long") == 1
    cache.invalidate_tags("tag")
    assert cache.get("long") is None
