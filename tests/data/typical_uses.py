"""Typical uses, for the type checkers. Both report an ignore that isn't needed, so each proves an error."""

import os
from datetime import timedelta
from typing import Any, assert_type

from cachelayer import (
    Cache,
    Cached,
    CachedBatch,
    CircuitBreaker,
    Counter,
    Explanation,
    Schedule,
    Stats,
    WriteBehind,
    WriteThrough,
)

cache = Cache(
    "memory://",
    scope=lambda: "tenant",
    timeout="250ms",
    local_bytes="1MiB",
    max_concurrent=None,
    pickle_secret=os.environ.get("SECRET"),
)
Cache(scope="app.tenants.current", version=7, jitter="5%", max_staleness=timedelta(seconds=2))
Cache(name_space="shop")  # type: ignore[call-arg]


@cache.cached("10m", tags=["n:{number}"], refresh_ahead="80%", breaker=CircuitBreaker(5, "30s"))
def plain(number: int) -> str:
    return ""


@cache.cached(lambda result: timedelta(seconds=len(result)), key=lambda number: number, catch=(OSError,))
async def awaited(number: int) -> str:
    return ""


@cache.cached_batch(60, absent_ttl="1m")
def batch(ids: list[int]) -> dict[int, str]:
    return {}


@cache.cached_batch(60)
async def awaited_batch(ids: list[int]) -> dict[int, str]:
    return {}


class Shop:
    @cache.cached(60, ignore=["self"])
    def method(self, number: int) -> str:
        return ""

    @cache.cached(60, ignore=["self"])
    async def later(self, number: int) -> str:
        return ""

    @staticmethod
    @cache.cached(60)
    def static(number: int) -> str:
        return ""

    @classmethod
    @cache.cached(60)
    def of_class(cls, number: int) -> str:
        return ""

    @cache.cached_batch(60, ignore=["self"])
    def many(self, ids: list[int]) -> dict[int, str]:
        return {}

    @classmethod
    @cache.cached_batch(60)
    def many_of_class(cls, ids: list[int]) -> dict[int, str]:
        return {}


async def functions() -> None:
    assert_type(plain(1), str)
    assert_type(plain.refresh(1), str)
    assert_type(plain.invalidate(1), bool)
    assert_type(plain.invalidate_all(wait=True), bool)
    assert_type(plain.keep_warm(1), Schedule)
    assert_type(plain.explain(1), Explanation)
    assert_type(plain.stats(), Stats)
    assert_type(plain.cache_info().hits, int)
    assert_type(plain.cache_parameters(), dict[str, Any])
    assert_type(plain.__wrapped__(1), str)
    plain.cache_clear()
    plain("text")  # type: ignore[arg-type]

    assert_type(await awaited(1), str)
    assert_type(await awaited.refresh(1), str)
    assert_type(await awaited.invalidate(1), bool)
    assert_type(await awaited.invalidate_all(), bool)


async def methods(shop: Shop) -> None:
    assert_type(shop.method(1), str)
    assert_type(Shop.method(shop, 1), str)
    assert_type(shop.method.refresh(1), str)
    assert_type(await shop.later(1), str)
    assert_type(await shop.later.invalidate(1), bool)
    assert_type(Shop.static(1), str)
    assert_type(shop.static(1), str)
    assert_type(Shop.of_class(1), str)
    assert_type(shop.of_class(1), str)
    assert_type(Shop.of_class.refresh(Shop, 1), str)
    assert_type(Shop.of_class.invalidate(Shop, 1), bool)
    shop.method("text")  # type: ignore[arg-type]
    Shop.of_class("text")  # type: ignore[arg-type]


async def batches(shop: Shop) -> None:
    assert_type(batch([1]), dict[int, str])
    assert_type(batch.invalidate([1]), bool)
    assert_type(await awaited_batch([1]), dict[int, str])
    assert_type(await awaited_batch.invalidate(1), bool)
    assert_type(shop.many([1]), dict[int, str])
    assert_type(Shop.many_of_class([1]), dict[int, str])
    batch.refresh([1])  # type: ignore[attr-defined]
    Shop.many_of_class.refresh([1])  # type: ignore[attr-defined]


a_function: Cached[[int], str] = plain
a_batch: CachedBatch[[list[int]], dict[int, str]] = batch
not_a_batch: CachedBatch[[int], str] = plain  # type: ignore[assignment]


async def by_key() -> None:
    assert_type(cache.get_or_load("key", lambda: plain(1), "1h"), str)
    assert_type(await cache.aio.get_or_load("key", lambda: awaited(1), 60), str)
    assert_type(cache.get_many([1, 2]), dict[int, Any])
    assert_type(cache.set(("user", 1), None, timedelta(hours=1), tags=["users"]), bool)
    assert_type(await cache.aio.delete("key", wait=True), bool)
    assert_type(await Counter(cache, "visits").aio.value(), int)
    async with cache.deferred():
        cache.set("key", 1)  # type: ignore[call-arg]


def load(key: int) -> str | None:
    return None


def save(key: int, value: str) -> None: ...
def save_many(values: dict[int, str]) -> None: ...


async def tables() -> None:
    through = WriteThrough(cache, "users", load=load, save=save, ttl="1h")
    behind = WriteBehind(
        cache, "users", load=load, save_many=save_many, ttl="1h", journal="sqlite:///journal"
    )
    assert_type(through.get(1), str | None)
    assert_type(await behind.aio.get(1), str | None)
    through.put(1, 2)  # type: ignore[arg-type]
