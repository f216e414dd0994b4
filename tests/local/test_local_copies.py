"""Promise 3: local copies follow invalidations, whatever happens to the bus."""

import pytest

from cachelayer import BackendUnavailable
from cachelayer_conformance.races import PATIENCE, Origin, caught_up, eventually, joiners, results, start

LONG_TRUST = {"max_staleness": 3600}


def test_the_echo_of_its_own_write_spares_a_process_its_copy(connect, server):
    cache = connect(server.url)
    cache.set("key", 1, 60)
    caught_up(cache, cache)
    assert (cache.get("key"), cache.stats().local_hits) == (1, 1)


def test_a_message_arrives_without_a_heartbeat(connect, server, monkeypatch):
    monkeypatch.setattr("cachelayer.shared.listener._LONGEST_BEAT", 3600)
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


@pytest.mark.parametrize("url", ["redis", "memcached"], indirect=True)
def test_late_news_of_an_earlier_invalidation_causes_no_second_load(open_cache, url, origin, monkeypatch):
    cache, other, deaf = open_cache(url), open_cache(url), Origin()
    listener = cache._engine.shared.listener
    cache.get("starts the listener")
    catch_up, stuck = listener._catch_up, deaf.pause()
    monkeypatch.setattr(listener, "_catch_up", lambda: deaf.read() and catch_up())
    stuck.wait()
    other.delete("key")
    gate = origin.pause()
    calls = [start(cache.get_or_load, "key", origin.read, 60)]
    gate.wait()
    other.delete("unrelated")
    stuck.open()
    caught_up(cache, other)
    calls.append(start(cache.get_or_load, "key", origin.read, 60))
    eventually(lambda: joiners(cache) or origin.loads > 1)
    gate.open()
    assert (results(calls), origin.loads) == (["old", "old"], 1)


def test_a_late_heartbeat_suspends_the_tier_and_a_good_one_restores_it(connect, proxy, clock, origin):
    cache = connect(proxy.url, clock=clock)
    page = cache.cached(60)(lambda: origin.read())
    page()
    heartbeat = proxy.hold(cache._engine.shared.leases.process)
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
    heartbeat = proxy.hold(cache._engine.shared.leases.process)
    heartbeat.wait()  # Its thread now hears nothing.
    origin.value = "new"
    writer.invalidate_tags("tag")
    assert (inner(), outer()) == ("old", "<new>")
    heartbeat.release()


def test_a_short_entry_does_not_shorten_a_tag_that_it_shares(connect, server, namespace):
    cache = connect(server.url, local_entries=0)
    cache.set("long", 1, 60, tags=["tag"])
    cache.set("short", 2, 0.05, tags=["tag"])
    assert server.client.pttl(f"{namespace}:#1:t:t:tag") > 60_000
    eventually(lambda: cache.get("short") is None)
    assert cache.get("long") == 1
    cache.invalidate_tags("tag")
    assert cache.get("long") is None


def test_a_load_that_was_claimed_before_an_invalidation_is_not_built_into_a_later_one(
    open_cache, server, proxy, origin
):
    """1. `middle` is claimed, and the reply is held. 2. The leaf is invalidated, unheard by this process.
    3. `page` begins, and joins `middle`'s flight. 4. `middle` goes on, with the leaf's old local copy."""
    writer, cache = open_cache(server.url), open_cache(proxy.url, **LONG_TRUST)
    leaf = cache.cached(60, tags=["tag"], name="leaf")(lambda: origin.read())
    middle = cache.cached(60, name="middle")(lambda number: leaf())
    page = cache.cached(60, name="page")(lambda: middle(1))
    middle(0)
    heartbeat = proxy.hold(b"\r\n" + cache._engine.shared.leases.process + b"\r\n")
    heartbeat.wait()
    claim = proxy.hold(b"c:middle")
    early = start(middle, 1)
    claim.wait()
    origin.value = "new"
    writer.invalidate_tags("tag")
    late = start(page)
    eventually(lambda: joiners(cache) == 1)
    claim.release()
    assert (early.result(PATIENCE), late.result(PATIENCE)) == ("old", "new")
    heartbeat.release()


def test_wait_returns_even_if_the_register_keeps_being_evicted(connect, server, namespace):
    call = start(connect(server.url, max_staleness=0.3).clear, wait=True)
    eventually(lambda: server.client.delete(f"{namespace}:#1:processes") is None or call.done())
    assert call.result()
