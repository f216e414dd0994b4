"""`max_concurrent`."""

import asyncio
import random
import threading

import pytest

from cachelayer import Overloaded
from cachelayer_conformance.races import PATIENCE, Gate, eventually, joiners, queued, results, start


def fill(page, origin, number=0):
    gate = origin.pause()
    call = start(page, number)
    gate.wait()
    return gate, call


def test_the_queue_is_first_in_first_out_and_hits_pass_it(connect, origin):
    cache, order = connect("memory://"), []
    page = cache.cached(60, name="page", max_concurrent=1, max_queued=5)(
        lambda n: order.append(n) or origin.read()
    )
    page("hit")
    gate, first = fill(page, origin)
    calls = []
    for number in range(1, 6):
        calls.append(start(page, number))
        eventually(lambda: queued(cache) == len(calls))
    with pytest.raises(Overloaded, match="page is running max_concurrent=1"):
        page(6)
    assert page("hit") == "old"
    gate.open()
    results([first, *calls])
    assert order == ["hit", *range(6)]


def test_beyond_the_queue_callers_get_a_stale_value_or_the_fallback(connect, origin, clock):
    options = {"max_concurrent": 1, "max_queued": 0, "stale_if_error": 60, "fallback": lambda: "spare"}
    page = connect("memory://", clock=clock).cached(60, name="page", **options)(lambda n: origin.read())
    page(1)
    clock.now += 61
    gate, first = fill(page, origin)
    assert (page(1), page(2)) == ("old", "spare")
    gate.open()
    results([first])


def test_the_caches_limit_covers_every_kind_of_load(connect, origin):
    cache = connect("memory://?max_concurrent=1&max_queued=0")
    page = cache.cached(60, name="page")(lambda n: origin.read())
    batch = cache.cached_batch(60, name="batch")(lambda ids: {})
    gate, first = fill(page, origin)
    for load in (lambda: cache.get_or_load("key", int, 60), lambda: page.refresh(1), lambda: batch([1])):
        with pytest.raises(Overloaded, match="the cache"):
            load()
    gate.open()
    assert (results([first]), batch([1])) == (["old"], {})


def test_nobody_stays_in_the_queue_for_ever(connect, origin):
    cache = connect("memory://")
    page = cache.cached(60, name="page", max_concurrent=1, load_timeout="100ms")(lambda n: origin.read())
    gate, first = fill(page, origin)
    with pytest.raises(Overloaded, match=r"waited 0\.05 s"):
        page(1)
    gate.open()
    assert (results([first]), queued(cache), page(1)) == (["old"], 0, "old")


def test_a_function_that_calls_itself_needs_one_place(connect):
    @connect("memory://", max_concurrent=1, max_queued=0).cached(60, name="fibonacci", max_concurrent=1)
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    assert fibonacci(12) == 144


def test_a_load_that_joins_a_queued_flight_lets_it_in(connect):
    cache, gate = connect("memory://", max_concurrent=1), Gate()
    inner = cache.cached(60, name="inner")(lambda: "inner")
    outer = cache.cached(60, name="outer")(lambda: gate.block() or inner())
    first = start(outer)
    gate.wait()
    second = start(inner)
    eventually(lambda: queued(cache))
    gate.open()
    assert results([first, second]) == ["inner"] * 2


def test_two_limited_functions_that_call_each_other(connect):
    cache, both = connect("memory://"), threading.Barrier(2, timeout=PATIENCE)

    @cache.cached(60, name="ping", max_concurrent=1)
    def ping(n):
        return n and (both.wait(), pong(0))[1]

    @cache.cached(60, name="pong", max_concurrent=1)
    def pong(n):
        return n and (both.wait(), ping(0))[1]

    assert results([start(ping, 1), start(pong, 1)]) == [0, 0]


def test_a_limit_holds_while_its_loads_wait_for_an_inner_one(connect, origin):
    cache, gate = connect("memory://", max_concurrent=10), origin.pause()
    settings = cache.cached(60, name="settings")(lambda: origin.read())
    heavy = cache.cached(60, name="heavy", max_concurrent=2)(lambda n: settings())
    view = cache.cached(60, name="view")(lambda n: heavy(n))
    calls = [start(view, number) for number in range(6)]
    eventually(lambda: queued(cache) == 4 and joiners(cache) == 1)
    assert heavy.stats().loads == 2
    gate.open()
    assert results(calls) == ["old"] * 6


class Peak:
    now = most = 0

    async def work(self):
        self.now += 1
        self.most = max(self.most, self.now)
        await asyncio.sleep(0)
        self.now -= 1


async def test_a_thousand_different_keys_run_four_at_a_time(open_cache, shared_redis):
    cache, peak = open_cache(shared_redis.url), Peak()

    @cache.cached(60, name="page", max_concurrent=4, max_queued=1000)
    async def page(number):
        await peak.work()
        return number

    assert await asyncio.gather(*map(page, range(1000))) == list(range(1000))
    assert peak.most == 4


async def test_a_load_that_fans_out_stays_within_the_limit(open_cache):
    cache, peak = open_cache("memory://", max_concurrent=3, max_queued=0), Peak()

    @cache.cached(60, name="part")
    async def part(number):
        await peak.work()

    @cache.cached(60, name="page")
    async def page():
        return len(await asyncio.gather(*map(part, range(50))))

    assert (await page(), peak.most) == (50, 3)


async def test_a_sync_call_on_the_loop_does_not_queue_behind_its_tasks(open_cache):
    cache, began, may_end = open_cache("memory://", max_concurrent=1), asyncio.Event(), asyncio.Event()
    task = asyncio.create_task(cache.aio.get_or_load("slow", lambda: began.set() or may_end.wait(), 60))
    await began.wait()
    assert cache.get_or_load("key", int, 60) == 0
    may_end.set()
    assert await task


async def test_a_cancelled_caller_leaves_the_queue_and_its_place(open_cache):
    cache = open_cache("memory://", max_concurrent=1)
    tasks = [asyncio.create_task(cache.aio.get_or_load(n, asyncio.Event().wait, 60)) for n in range(3)]
    while queued(cache) < 2:
        await asyncio.sleep(0)
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)
    assert (queued(cache), await cache.aio.get_or_load(0, int, 60)) == (0, 0)


@pytest.mark.parametrize("seed", range(20))
async def test_no_graph_of_nested_calls_deadlocks(open_cache, seed):
    chance = random.Random(seed)
    cache = open_cache("memory://", max_concurrent=chance.randint(1, 4))
    below = {n: chance.sample(range(n), min(n, chance.randint(0, 3))) for n in range(40)}

    async def node(n):
        for _ in range(chance.randint(0, 3)):
            await asyncio.sleep(0)
        return max(await asyncio.gather(*map(call, below[n])), default=0) + 1

    functions = [cache.cached(60, name=f"f{i}", max_concurrent=chance.randint(1, 2))(node) for i in range(3)]

    def call(n):
        return functions[n % 3](n)

    depths = await asyncio.wait_for(asyncio.gather(*map(call, chance.sample(range(40), 40))), PATIENCE)
    assert (min(depths), cache.stats().loads) == (1, 40)
