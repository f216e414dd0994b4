"""Refresh-ahead and stale values. Servers keep their own time, so "old" is given a life of a millisecond."""

import time

import pytest

from cachelayer import Overloaded
from cachelayer.testing import Probe
from cachelayer_conformance.races import (
    PATIENCE,
    eventually,
    queued,
    refreshes_end,
    results,
    start,
)


def soon_due(cache, origin, **options):
    ttl = {"old": 1000, "new": 10**8}.get
    return cache.cached(ttl, refresh_ahead=1e-6, name="page", tags=["tag"], **options)(lambda: origin.read())


def soon_expired(cache, origin, **options):
    """Returns the function once its first value has expired."""
    ttl = {"old": 0.001, "new": 1000}.get
    page = cache.cached(ttl, name="page", tags=["tag"], **options)(lambda: origin.read())
    assert page() == "old"
    time.sleep(0.005)  # No race: it only has to be more than the TTL.
    return page


def test_one_process_refreshes_while_all_readers_get_hits(cache, other, origin):
    here, there = soon_due(cache, origin), soon_due(other, origin)
    assert here() == "old"
    origin.value, gate = "new", origin.pause()
    eventually(lambda: here() == "old" and origin.loads == 2)
    gate.wait()
    assert results([start(page) for page in [here, there] * 10]) == ["old"] * 20
    refreshes_end(other)
    gate.open()
    eventually(lambda: here() == there() == "new")
    assert (origin.loads, here.stats().stale_served) == (2, 0)


def test_a_refresh_reaches_every_copy_of_a_sharded_entry(connect, url, origin):
    page = soon_due(cache := connect(url, local_entries=0), origin, shards=3)
    page()
    origin.value, gate = "new", origin.pause()
    eventually(lambda: page() and origin.loads == 2)
    gate.open()
    refreshes_end(cache)
    eventually(lambda: {page() for _ in range(30)} == {"new"})
    assert origin.loads == 2


def test_an_invalidation_during_a_refresh_wins(cache, other, origin):
    page = soon_expired(cache, origin, stale_while_revalidate=60)
    gate = origin.pause()
    assert page() == "old"
    gate.wait()
    origin.value = "new"
    other.invalidate_tags("tag")
    gate.open()
    refreshes_end(cache)
    assert (page(), page.stats().stale_served) == ("new", 1)


def test_stale_if_error_serves_the_expired_value_until_the_origin_is_back(cache, origin):
    page = soon_expired(cache, origin, stale_if_error=60)
    origin.value = ConnectionError()
    assert (page(), page.stats().stale_served) == ("old", 1)
    origin.value = "new"
    assert page() == "new"


@pytest.mark.parametrize("during_the_load", [False, True])
def test_a_cleared_value_does_not_come_back_as_stale(cache, other, origin, during_the_load):
    page = soon_expired(cache, origin, stale_if_error=60)
    origin.value, gate = ConnectionError(), origin.pause()
    during_the_load or other.clear()
    call = start(page)
    gate.wait()
    during_the_load and other.clear()
    gate.open()
    assert isinstance(call.exception(PATIENCE), ConnectionError)


def test_a_soft_timeout_serves_the_stale_value_while_the_load_goes_on(cache, origin):
    page = soon_expired(cache, origin, stale_if_error=60, soft_timeout="10ms")
    origin.value, gate = "new", origin.pause()
    assert page() == page() == "old"
    gate.open()
    refreshes_end(cache)
    assert (page(), origin.loads) == ("new", 2)


def test_a_waiter_that_times_out_gets_the_stale_value(cache, other, origin):
    here = soon_expired(cache, origin, stale_if_error=60, load_timeout="300ms")
    origin.value, gate = "new", origin.pause()
    leader = start(here)
    gate.wait()
    assert here() == "old"
    gate.open()
    assert results([leader]) == ["new"]


def test_what_is_built_on_a_stale_value_is_not_stored(cache, origin):
    inner = soon_expired(cache, origin, stale_if_error=60)
    outer = cache.cached(60, name="outer")(lambda: inner().upper())
    origin.value = ConnectionError()
    assert outer() == "OLD"
    origin.value = "new"
    assert outer() == outer() == "NEW"


def test_a_schedule_keeps_a_call_warm_through_an_invalidation(cache, other, origin):
    origin.value = "new"
    here, there = soon_due(cache, origin), soon_due(other, origin)
    schedules = here.keep_warm(), there.keep_warm()
    eventually(lambda: origin.loads)
    assert (here(), origin.loads) == ("new", 1)
    other.invalidate_tags("tag")
    eventually(lambda: origin.loads == 2)
    for schedule in schedules:
        schedule.stop()
    eventually(lambda: not Probe(cache).schedules)


def test_a_queued_load_leaves_its_key_to_a_process_with_room(cache, other, origin):
    here, there = (
        c.cached(60, name="page", max_concurrent=1, max_queued=1)(lambda n: origin.read())
        for c in (cache, other)
    )
    gate = origin.pause()
    first = start(here, 1)
    gate.wait()
    second = start(here, 2)
    eventually(lambda: queued(cache))
    with pytest.raises(Overloaded):
        here(3)
    assert [there(2), there(3), here(3)] == ["old"] * 3
    gate.open()
    assert (results([first, second]), origin.loads) == (["old"] * 2, 3)
