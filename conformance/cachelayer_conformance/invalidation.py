"""Promise 2: once an invalidation has returned, no later caller gets what came before it."""

import asyncio

import pytest

from cachelayer import add_tags
from cachelayer_conformance.races import PATIENCE, Origin, caught_up, eventually, joiners, start

WAYS = {
    "invalidate": lambda cache, page: page.invalidate(7),
    "invalidate_all": lambda cache, page: page.invalidate_all(),
    "tag": lambda cache, page: cache.invalidate_tags("unrelated", "agency:7"),
    "late tag": lambda cache, page: cache.invalidate_tags("late"),
    "clear": lambda cache, page: cache.clear(),
    "refresh": lambda cache, page: page.refresh(7) == "new",
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def page_of(cache, origin):
    @cache.cached(60, tags=["agency:{number}"], name="page")
    def page(number):
        value = origin.read()
        add_tags("late")
        return value

    return page


@each_way
def test_a_stored_value_goes_from_both_tiers(cache, other, origin, way):
    page = page_of(cache, origin)
    assert page(7) == page(7) == "old"
    origin.value = "new"
    assert way(cache, page) is True
    assert page_of(other, origin)(7) == page(7) == "new"
    assert origin.loads == 2


@each_way
@pytest.mark.parametrize("by", ["this process", "another"])
def test_a_load_begun_earlier_is_not_stored(cache, other, origin, way, by):
    page, gate = page_of(cache, origin), origin.pause()
    early = start(page, 7)
    gate.wait()
    origin.value = "new"
    invalidator = cache if by == "this process" else other
    way(invalidator, page_of(invalidator, origin))
    gate.open()
    assert early.result(PATIENCE) == "old"
    assert page(7) == page_of(other, origin)(7) == "new"


@pytest.mark.parametrize("way", ["invalidate", "invalidate_all", "tag", "clear"])
@pytest.mark.parametrize("where", ["this process", "another"])
def test_a_later_caller_does_not_wait_for_a_doomed_load(cache, other, origin, way, where):
    page, gate = page_of(cache, origin), origin.pause()
    early = start(page, 7)
    gate.wait()
    origin.value = "new"
    WAYS[way](cache, page)
    assert page_of(cache if where == "this process" else other, origin)(7) == "new"
    gate.open()
    early.result(PATIENCE)
    assert (page(7), origin.loads) == ("new", 2)


def test_a_joiner_that_came_after_the_invalidation_goes_round_again(cache, origin):
    page, gate = page_of(cache, origin), origin.pause()
    early = start(page, 7)
    gate.wait()
    origin.value = "new"
    cache.invalidate_tags("late")  # Not yet known to be one of this load's tags.
    late = start(page, 7)
    eventually(lambda: joiners(cache) == 1)
    gate.open()
    assert (early.result(PATIENCE), late.result(PATIENCE)) == ("old", "new")


@pytest.mark.parametrize("write", ["set", "delete"])
def test_a_write_beats_a_load_begun_earlier(cache, other, origin, write):
    gate = origin.pause()
    early = start(cache.get_or_load, "key", origin.read, 60)
    gate.wait()
    assert other.set("key", "new", 60) if write == "set" else other.delete("key")
    gate.open()
    early.result(PATIENCE)
    assert cache.get("key") == other.get("key") == ("new" if write == "set" else None)


@each_way
def test_a_refresh_begun_earlier_is_not_stored(cache, other, origin, way):
    page = page_of(cache, origin)
    page(7)
    gate = origin.pause()
    refresh = start(page.refresh, 7)
    gate.wait()
    assert page(7) == "old"
    origin.value = "new"
    way(other, page_of(other, origin))
    gate.open()
    refresh.result(PATIENCE)
    assert page(7) == "new"


def test_a_refresh_that_fails_leaves_the_old_value(cache, origin):
    page = page_of(cache, origin)
    page(7)
    origin.value = KeyError()
    with pytest.raises(KeyError):
        page.refresh(7)
    assert page(7) == "old"


def test_an_invalidation_spares_what_it_does_not_name(cache, origin):
    page = page_of(cache, origin)
    cache.set("key", 1, 60)
    page(7), page(8)
    page.invalidate(7), cache.invalidate_tags("agency:7", "key"), cache.delete("agency:8")
    page(8)
    assert origin.loads == 2
    page.invalidate_all()
    assert cache.get("key") == 1


def test_clear_spares_other_namespaces(cache, connect, url, namespace):
    neighbour = connect(url, namespace=namespace + ":v")
    neighbour.set("key", "theirs", 60), cache.set("key", "ours", 60)
    cache.clear()
    assert (cache.get("key"), connect(url, namespace=namespace + ":v").get("key")) == (None, "theirs")


def test_unrelated_invalidations_do_not_stop_a_late_tag_from_being_cached(cache, other, origin):
    page, gate = page_of(cache, origin), origin.pause()
    call = start(page, 7)
    gate.wait()
    other.invalidate_tags(*map(str, range(900)))
    gate.open()
    call.result(PATIENCE)
    assert (page_of(other, origin)(7), origin.loads) == ("old", 1)


def nested(cache, origin):
    inner = page_of(cache, origin)
    return inner, cache.cached(60, name="outer")(lambda: f"<{inner(7)}>")


@pytest.mark.parametrize("way", ["invalidate_all", "tag", "late tag"])
@pytest.mark.parametrize("inner_from", ["a load", "the shared tier", "the local tier"])
def test_an_outer_function_inherits_tags(cache, other, origin, way, inner_from):
    inner, outer = nested(cache, origin)
    if inner_from != "a load":
        page_of(cache if inner_from == "the local tier" else other, origin)(7)
    assert outer() == "<old>"
    origin.value = "new"
    WAYS[way](cache, inner)
    assert nested(other, origin)[1]() == outer() == "<new>"


def test_an_outer_function_inherits_the_key(cache, origin):
    inner, outer = nested(cache, origin)
    outer()
    origin.value = "new"
    inner.invalidate(7)
    assert (inner(7), outer()) == ("new", "<new>")


def test_a_loader_inherits_the_tags_of_keys_that_it_reads(cache):
    cache.set("one", 1, 60, tags=["a"]), cache.set("two", 2, 60, tags=["b"])
    total = cache.cached(60)(lambda: cache.get("one", 0) + sum(cache.get_many(["two"]).values()))
    assert total() == 3
    cache.invalidate_tags("a")
    assert total() == 2
    cache.invalidate_tags("b")
    assert total() == 0


def test_deferred_holds_invalidations_until_the_outermost_block_ends(cache, other):
    cache.set_many({"a": 1, "b": 2}, 60)
    cache.set("c", 3, 60, tags=["tag"])
    with cache.deferred():
        with cache.deferred():
            cache.delete("a")
        cache.invalidate_tags("tag")
        assert cache.get_many(["a", "b", "c"]) == {"a": 1, "b": 2, "c": 3}
        other.delete("b")
        caught_up(cache, other)
        assert cache.get("b") is None
    assert cache.get_many(["a", "c"]) == {}


def test_a_failed_deferred_block_invalidates_and_takes_back_what_it_set(cache):
    cache.set("deleted", 1, 60)
    with pytest.raises(KeyError), cache.deferred():
        cache.delete("deleted")
        cache.set("uncommitted", 2, 60)
        raise KeyError
    assert cache.get_many(["deleted", "uncommitted"]) == {}


async def test_a_task_that_outlives_a_deferred_block_invalidates_at_once(open_cache, url):
    cache, later = open_cache(url), asyncio.Event()
    await cache.aio.set_many({"a": 1, "b": 2}, 60)

    async def delete_later():
        await later.wait()
        await cache.aio.delete("b")

    async with cache.deferred():
        await cache.aio.delete("a")
        task = asyncio.create_task(delete_later())
    assert await cache.aio.get_many(["a", "b"]) == {"b": 2}
    later.set()
    await task
    assert await cache.aio.get("b") is None


def test_an_invalidation_reaches_every_release_and_they_do_not_evict_each_other(connect, url):
    origin = Origin()
    caches = [connect(url, local_entries=0) for _ in range(3)]
    releases = [
        caches[0].cached(60, name="page")(lambda number: ("first", origin.read())),
        caches[1].cached(60, name="page")(lambda number: ("second", origin.read())),
        caches[2].cached(60, name="page", version=2)(lambda number: ("second", origin.read())),
    ]
    assert [page(7)[0] for page in releases * 2] == ["first", "second", "second"] * 2
    assert origin.loads == 3
    origin.value = "new"
    releases[0].invalidate(7)
    assert [page(7)[1] for page in releases] == ["new"] * 3
