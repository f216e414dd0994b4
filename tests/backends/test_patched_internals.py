"""Tests for every backend that have to patch the cache's internals, so they aren't in the shipped suite."""

import pytest

from cachelayer import add_tags
from cachelayer.serialization.names import MAX_TAGS
from cachelayer_conformance.freshness import soon_expired
from cachelayer_conformance.invalidation import page_of
from cachelayer_conformance.races import PATIENCE, start


def test_a_refresh_that_ends_between_look_and_lease_is_not_repeated(
    cache, other, origin, is_async, monkeypatch
):
    here = soon_expired(cache, origin, stale_if_error=60)
    there = other.cached({"new": 1000}.get, name="page", tags=["tag"], stale_if_error=60)(
        lambda: origin.read()
    )
    origin.value, interlopers = "new", [there]
    runtime = cache._engine.asyncio if is_async else cache._engine.blocking
    store = cache._engine.shared._stores[runtime]
    real = store.claim_many

    async def claim_many(slots, lease, timeout, look):
        if interlopers and not look:
            await runtime.offload(interlopers.pop())
        return await real(slots, lease, timeout, look)

    monkeypatch.setattr(store, "claim_many", claim_many, raising=False)
    assert (here(), origin.loads, interlopers) == ("new", 2, [])


@pytest.mark.parametrize("among_them", [[], ["late"]])
def test_when_the_log_overflows_during_every_load(cache, other, origin, among_them, monkeypatch):
    """The process's history too. The first load can't be shown to be sound, but the second can, if it is."""
    monkeypatch.setattr("cachelayer.local.history.MAX_NAMES", 0)
    page = page_of(cache, origin)
    for _ in range(2):
        gate = origin.pause()
        call = start(page, 7)
        gate.wait()
        other.invalidate_tags(*among_them, *map(str, range(12_000)))
        gate.open()
        call.result(PATIENCE)
    page_of(other, origin)(7)
    assert origin.loads == (3 if among_them else 2)


@pytest.mark.parametrize(("count", "loads"), [(MAX_TAGS, 1), (MAX_TAGS + 1, 2)])
def test_a_result_with_too_many_tags_is_returned_but_not_stored(cache, other, count, loads, monkeypatch):
    monkeypatch.setattr("cachelayer.core.dependencies.MAX_DEPENDENCIES", MAX_TAGS)

    def many():
        add_tags(*map(str, range(count)))
        return "value"

    assert [each.cached(60)(many)() for each in (cache, other)] == ["value"] * 2
    assert cache.stats().loads + other.stats().loads == loads
