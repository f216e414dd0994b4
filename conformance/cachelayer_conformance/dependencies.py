"""Promise 2: whatever invalidates an entry also invalidates the entries that were built on it."""

import asyncio
import functools

import pytest

from cachelayer import WriteBehind, WriteThrough
from cachelayer_conformance.races import PATIENCE, caught_up, start


class Shop:
    """A price, kept in one of several ways, for one process."""

    def __init__(self, cache, way, origin, tmp_path, cleanup):
        def save(key, value):
            origin.value = value

        function = cache.cached(60, name="price")(lambda key: origin.value)
        batch = cache.cached_batch(60, name="prices")(lambda ids: dict.fromkeys(ids, origin.value))
        through = WriteThrough(cache, "through", load=lambda key: origin.value, save=save, ttl=60)
        if way == "write-behind":
            options = {"ttl": 60, "journal": f"sqlite:///{tmp_path}/journal", "background": False}
            behind = WriteBehind(cache, "behind", load=lambda key: "old", save_many=id, **options)
            cleanup.callback(behind.close)
        self.read, self._change = {
            "invalidate": (lambda: function(1), lambda: function.invalidate(1)),
            "refresh": (lambda: function(1), lambda: function.refresh(1)),
            "batch": (lambda: batch([1, 2])[1], lambda: batch.invalidate(1)),
            "delete": (lambda: cache.get_or_load(1, lambda: origin.value, 60), lambda: cache.delete(1)),
            "set": (lambda: cache.get_or_load(1, lambda: "old", 60), lambda: cache.set(1, "new", 60)),
            "missed": (lambda: cache.get(1, "old"), lambda: cache.set(1, "new", 60)),
            "missed of many": (lambda: cache.get_many([1, 2]).get(1, "old"), lambda: cache.set(1, "new", 60)),
            "write-through": (lambda: through.get(1), lambda: through.put(1, "new")),
            "write-behind": (lambda: behind.get(1), lambda: behind.put(1, "new")),
        }[way]
        self._origin = origin

    def change(self):
        self._origin.value = "new"
        self._change()


in_every_way = pytest.mark.parametrize(
    "way",
    [
        *("invalidate", "refresh", "batch", "delete", "set"),
        *("missed", "missed of many", "write-through", "write-behind"),
    ],
)


@in_every_way
def test_an_entry_follows_the_keys_that_it_read(open_cache, url, way, origin, tmp_path, cleanup):
    open_shop = functools.partial(Shop, way=way, origin=origin, tmp_path=tmp_path, cleanup=cleanup)
    caches = [open_cache(url), open_cache(url), open_cache(url, local_entries=0)]

    def site(cache):
        shop = open_shop(cache)
        block = cache.cached(60, name="block", ignore=["shop"])(lambda shop: shop.read())
        return functools.partial(cache.cached(60, name="page", key=lambda: 0)(lambda b: b(shop)), block)

    pages = [site(cache) for cache in caches]
    assert [page() for page in pages] == ["old"] * 3
    caches[0].set("unrelated", 1, 60)
    assert [page() for page in pages] == ["old"] * 3
    assert sum(page.func.stats().loads for page in pages) == 1
    open_shop(caches[0]).change()
    caught_up(caches[1], caches[0])
    assert [page() for page in reversed(pages)] == ["new"] * 3


@in_every_way
def test_a_load_is_void_if_a_key_that_it_read_changes(open_cache, url, way, origin, tmp_path, cleanup):
    cache = open_cache(url)
    shop, writer = (Shop(each, way, origin, tmp_path, cleanup) for each in (cache, open_cache(url)))
    page = cache.cached(60, name="page")(lambda: (shop.read(), origin.read())[0])
    gate, loading = origin.pause(), start(page)
    gate.wait()
    writer.change()
    gate.open()
    assert (loading.result(PATIENCE), page()) == ("old", "new")


async def test_async_loaders_follow_keys_too(open_cache, url):
    cache = open_cache(url)

    @cache.cached(60)
    async def page():
        return await asyncio.gather(cache.aio.get("a"), cache.aio.get_many(["b"]), fill_aside())

    async def fill_aside():
        return await cache.aio.get("c") or await cache.aio.set("c", True, 60)

    assert await page() == await page() == [None, {}, True]
    assert page.stats().loads == 1
    for key in "ab":
        await cache.aio.set(key, 1, 60)
        assert (await page())[0] == 1
    assert await page() == [1, {"b": 1}, True]


@pytest.mark.parametrize("local_entries", [0, 100])
def test_a_loader_may_fill_the_keys_that_it_misses(open_cache, url, origin, local_entries):
    cache = open_cache(url, local_entries=local_entries)

    @cache.cached(60)
    def block():
        if (value := cache.get("aside")) is None:
            cache.set("aside", value := origin.read(), 60)
        cache.set("written first", 1, 60)
        return value, cache.get("written first")

    page = cache.cached(60, name="page")(lambda: block())
    assert (page(), page(), page.stats().loads, block.stats().loads) == (("old", 1), ("old", 1), 1, 1)
    cache.set("aside", "new", 60)
    assert page() == ("new", 1)


def test_anothers_write_after_a_loaders_own_still_voids_it(open_cache, url, origin):
    cache = open_cache(url)

    @cache.cached(60)
    def page():
        if (value := cache.get("aside")) is None:
            cache.set("aside", value := "old", 60)
        origin.read()
        return value

    gate, loading = origin.pause(), start(page)
    gate.wait()
    open_cache(url).set("aside", "new", 60)
    gate.open()
    assert (loading.result(PATIENCE), page()) == ("old", "new")


def test_a_loader_that_changes_what_it_has_used_is_not_stored(open_cache, url, caplog):
    cache = open_cache(url)
    cache.set("count", 0, 60)

    @cache.cached(60, name="page")
    def page():
        count = cache.get("count")
        cache.set("count", count + 1, 60)
        return count

    assert (page(), page(), page.stats().bypassed) == (0, 1, {"changed-its-input": 2})
    assert caplog.text.count("a result of page: it changed a key") == 1


def test_an_entry_that_reads_ten_thousand_keys(open_cache, url):
    cache, reader = open_cache(url), open_cache(url, local_entries=0)
    keys = [f"a-product-with-a-long-key:{'x' * 80}:{number}" for number in range(10_000)]

    def total(cache):
        return cache.get_or_load("total", lambda: sum(cache.get_many(keys).values()), 60)

    assert total(cache) == total(reader) == 0
    cache.set("unrelated", 1, 60)
    assert (total(reader), reader.stats().loads) == (0, 0)
    cache.set(keys[-1], 7, 60)
    assert (reader.get("total"), cache.get("total")) == (None, None)
