"""Refresh-ahead, stale values, fallbacks and the breaker, by an injected clock."""

import asyncio
import contextvars
import threading

import pytest

from cachelayer import Cache, CircuitBreaker, CircuitOpen, ConfigError, UncacheableValue
from cachelayer_conformance.races import PATIENCE, eventually, joiners, refreshes_end, results, start


@pytest.fixture
def cache(connect, clock):
    return connect("memory://", clock=clock, jitter=0)


def page_of(cache, origin, ttl=100, **options):
    page = cache.cached(ttl, name="page", **options)(lambda: origin.read())
    assert page() == "old"
    origin.value = "new"
    return page


def test_a_refresh_begins_at_its_fraction_of_the_ttl_and_only_on_a_read(cache, origin, clock):
    page = page_of(cache, origin, refresh_ahead="80%")
    clock.now += 79
    page(), refreshes_end(cache)
    clock.now += 2
    assert origin.loads == 1
    assert page() == "old"
    refreshes_end(cache)
    assert (page(), origin.loads) == ("new", 2)


def test_no_reader_waits_across_twenty_expiries(cache, clock):
    threads = []
    page = cache.cached(100, refresh_ahead=0.8, name="page")(lambda: threads.append(clock.now) or clock.now)
    page()
    for _ in range(400):
        clock.now += 5
        assert 0 < clock.now - page() < 100
        refreshes_end(cache)
    assert len(threads) == 26


def test_a_slow_loader_starts_earlier(cache, clock):
    @cache.cached(100, refresh_ahead=0.8, name="page")
    def page():
        clock.now += 30

    page()
    assert page.explain().local_ttl == pytest.approx(50)


def test_an_entry_expires_though_its_refresh_hangs(cache, origin, clock):
    page, gate = page_of(cache, origin, refresh_ahead=0.8), origin.pause()
    clock.now += 90
    assert page() == "old"
    gate.wait()
    clock.now += 11
    waiter = start(page)
    eventually(lambda: joiners(cache))
    gate.open()
    assert (waiter.result(PATIENCE), origin.loads) == ("new", 2)


def test_a_failed_refresh_is_logged_and_not_repeated_at_once(cache, origin, clock, caplog):
    page = page_of(cache, origin, stale_while_revalidate=50)
    origin.value, clock.now = ConnectionError("gone"), clock.now + 110
    for _ in range(5):
        assert page() == "old"
        refreshes_end(cache)
    assert origin.loads == 2 and "its refresh failed" in caplog.text
    clock.now += 41
    with pytest.raises(ConnectionError):
        page()


def test_a_load_with_borrowed_arguments_is_refreshed_by_one_caller_inline(cache, origin, clock):
    page = cache.cached(100, stale_while_revalidate=50, ignore=["db"], name="page")(lambda db: db.read())
    page(origin)
    origin.value, gate, clock.now = "new", origin.pause(), clock.now + 110
    elected = start(page, origin)
    gate.wait()
    assert page(None) == "old"
    gate.open()
    assert (elected.result(PATIENCE), page(None)) == ("new", "new")


def test_a_refresh_sees_the_callers_context(open_cache, clock):
    cache, tenant = open_cache("memory://", clock=clock), contextvars.ContextVar("tenant")
    page = cache.cached(100, stale_while_revalidate=50, name="page")(
        lambda: (tenant.get(), threading.get_ident())
    )
    tenant.set("first"), page(), tenant.set("second")
    clock.now += 110
    page(), refreshes_end(cache)
    assert page()[0] == "second" and page()[1] != threading.get_ident()


def test_a_refresh_has_its_own_copy_of_plain_arguments(cache, origin, clock):
    search = cache.cached(100, refresh_ahead=0.5, name="search")(
        lambda query: [origin.read(), query.pop("page")]
    )
    search({"page": 1})
    origin.value, gate, query, clock.now = "new", origin.pause(), {"page": 1}, clock.now + 60
    search(query)
    query["page"] = 2
    gate.open(), refreshes_end(cache)
    assert search({"page": 1}) == ["new", 1]


def test_a_refresh_is_dropped_if_another_argument_is_changed_under_it(cache, origin, clock):
    class Cursor:
        page = 1

        def __cache_key__(self):
            return self.page

    search = cache.cached(100, refresh_ahead=0.5, name="search")(lambda cursor: [origin.read(), cursor.page])
    search(cursor := Cursor())
    gate, clock.now = origin.pause(), clock.now + 60
    search(cursor), gate.wait()
    cursor.page = 2
    gate.open(), refreshes_end(cache)
    assert search(Cursor()) == ["old", 1]


def test_a_refresh_waits_for_new_inner_values(cache, origin, clock):
    inner = page_of(cache, origin, stale_while_revalidate=1000)
    outer = cache.cached(100, stale_while_revalidate=1000, name="outer")(lambda: inner())
    outer()
    clock.now += 200
    assert outer() == "old"
    refreshes_end(cache)
    assert outer() == "new"


def test_a_refresh_that_ended_with_its_loop_is_made_up_for(open_cache, origin, clock):
    @open_cache("memory://", clock=clock).cached(100, stale_while_revalidate=1000, name="page")
    async def page():
        for _ in range(20):
            await asyncio.sleep(0)
        return origin.read()

    asyncio.run(page())
    origin.value, clock.now = "new", clock.now + 200
    assert [asyncio.run(page()) for _ in range(2)] == ["old", "new"]


def test_one_functions_hung_refreshes_hold_up_no_other(cache, origin, clock, monkeypatch, caplog):
    monkeypatch.setattr("cachelayer.core.background.MAX_RUNNING", 1)
    hung = cache.cached(100, stale_while_revalidate=100, name="hung")(lambda number: origin.read())
    hung(1), hung(2)
    healthy, gate = page_of(cache, origin, stale_if_error=100, soft_timeout=PATIENCE), origin.pause()
    clock.now += 110
    hung(1), gate.wait()
    assert (hung(2), healthy(), hung.stats().loads) == ("old", "new", 3)
    assert "put off" in caplog.text
    gate.open()


def test_a_schedule_outlasts_a_load_that_hangs(connect, origin):
    gate = origin.pause()
    page = connect("memory://").cached(100, refresh_ahead=0.8, load_timeout="20ms", name="page")(
        lambda: origin.read()
    )
    page.keep_warm()
    assert eventually(lambda: origin.loads == 2)
    gate.open()


def test_refresh_keeps_the_old_value_if_an_inner_call_falls_back(cache, origin):
    inner = cache.cached(1, name="inner", when=lambda _: False, fallback=lambda: "spare")(
        lambda: origin.read()
    )
    page = cache.cached(100, name="page")(lambda: inner())
    page()
    origin.value = OSError()
    assert (page.refresh(), page()) == ("spare", "old")


@pytest.mark.parametrize("fallback", [None, lambda: "spare"])
def test_nested_functions_that_share_a_breaker_count_each_failure_once(cache, origin, fallback):
    breaker, origin.value, states = CircuitBreaker(failures=3), OSError(), []
    inner = cache.cached(60, name="inner", breaker=breaker, fallback=fallback)(lambda: origin.read())
    outer = cache.cached(60, name="outer", breaker=breaker, fallback=str)(lambda: inner())
    for _ in range(3):
        outer(), states.append(breaker.state)
    assert states == ["closed", "closed", "open"]


def test_an_error_outside_catch_does_not_open_the_breaker(cache):
    breaker = CircuitBreaker(failures=1)
    with pytest.raises(KeyError):
        cache.cached(60, name="page", breaker=breaker, catch=OSError)(lambda: {}["missing"])()
    assert breaker.state == "closed"


def test_a_stale_value_comes_before_the_fallback_and_only_within_its_window(cache, origin, clock):
    page = page_of(cache, origin, stale_if_error=50, fallback=lambda: "spare")
    outer = cache.cached(1000, name="outer")(lambda: page())
    origin.value, clock.now = ConnectionError(), clock.now + 149
    assert page() == "old"
    clock.now += 2
    assert page() == outer() == "spare"
    origin.value = "new"
    assert page() == outer() == "new"


def test_a_fallback_gets_the_arguments(cache):
    divide = cache.cached(60, name="divide", fallback=lambda a, b=0: [a, b])(lambda a, b=0: a / b)
    assert divide(7) == [7, 0]


@pytest.mark.parametrize("soft_timeout", [None, PATIENCE])
def test_only_the_errors_in_catch_are_covered(cache, origin, clock, soft_timeout):
    page = page_of(cache, origin, stale_if_error=50, catch=OSError, soft_timeout=soft_timeout)
    origin.value, clock.now = KeyError(), clock.now + 110
    with pytest.raises(KeyError):
        page()
    origin.value = OSError()
    assert page() == "old"


def test_a_load_within_the_soft_timeout_is_returned_even_if_it_is_not_stored(cache, origin, clock):
    page = page_of(cache, origin, stale_if_error=50, soft_timeout=PATIENCE, when=lambda value: value == "old")
    clock.now += 110
    assert (page(), origin.loads) == ("new", 2)


def test_no_fallback_hides_a_value_that_can_never_be_stored(cache):
    with pytest.raises(UncacheableValue):
        cache.cached(60, name="page", fallback=lambda: 1)(lambda: object())()


def test_entries_filled_together_expire_apart_and_never_late(connect, clock):
    cache = connect("memory://", clock=clock)
    page = cache.cached(100, name="page")(lambda number: number)
    cache.set_many(dict.fromkeys(range(200), 1), 100)
    lives = {page.explain(page(number)).local_ttl for number in range(200)}
    assert len(lives) == 200 and 90 <= min(lives) < max(lives) <= 100
    clock.now += 95
    assert 20 < len(cache.get_many(range(200))) < 180


def test_a_corrupt_stamp_is_a_miss(open_cache, server, origin):
    page = page_of(open_cache(server.url, local_entries=0), origin, stale_if_error=60)
    (key,) = server.client.keys("*:v:*")
    stored = server.client.get(key)
    server.client.setrange(key, stored.index(b"\n", stored.index(b"\n") + 1) + 3, b"\xff\x7f")
    assert page() == page() == "new"


def test_closing_the_cache_stops_its_schedules(cache, origin):
    page_of(cache, origin, refresh_ahead=0.5).keep_warm()
    cache.close()
    eventually(lambda: not cache._engine.background.schedules)


def test_an_open_breaker_spares_the_origin_and_then_lets_one_probe_through(cache, origin, clock):
    breaker = CircuitBreaker(failures=2, reset_after=30, clock=clock)
    page = cache.cached(1000, name="page", breaker=breaker)(lambda number: origin.read())
    assert page(0) == "old"
    origin.value = OSError()
    for expected in (OSError, OSError, CircuitOpen):
        with pytest.raises(expected) as raised:
            page(1)
    assert (raised.value.retry_after, breaker.state, origin.loads, page(0)) == (30, "open", 3, "old")
    origin.value, gate, clock.now = "new", origin.pause(), clock.now + 30
    probe = start(page, 1)
    gate.wait()
    with pytest.raises(CircuitOpen, match="half-open"):
        page(2)
    gate.open()
    assert (results([probe]), breaker.state, page(2)) == (["new"], "closed", "new")


def test_a_probe_that_hangs_gives_up_its_place_and_its_late_result_counts_for_nothing(clock):
    breaker = CircuitBreaker(failures=1, reset_after=30, clock=clock)
    breaker.failed()
    clock.now += 30
    hung, context = breaker.guard(), contextvars.copy_context()
    context.run(hung.__enter__)
    clock.now += 30
    with pytest.raises(OSError), breaker.guard():
        raise OSError
    context.run(hung.__exit__, None, None, None)
    assert breaker.state == "open"


def test_a_probe_may_call_through_its_own_breaker(clock):
    breaker = CircuitBreaker(failures=1, clock=clock)
    breaker.failed()
    clock.now += 10
    with breaker.guard(), breaker.guard():
        pass
    assert breaker.state == "closed"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"refresh_ahead": 80}, "fraction below 1"),
        ({"refresh_ahead": 0}, "such as 0.8"),
        ({"refresh_ahead": True}, "fraction"),
        ({"stale_if_error": True}, "not a duration"),
        ({"soft_timeout": 1}, "stale_if_error"),
        ({"fallback": []}, "function of the same arguments"),
        ({"fallback": lambda other: 1}, "can't take the arguments"),
        ({"catch": "OSError"}, "exception class"),
        ({"breaker": True}, "CircuitBreaker"),
        ({"max_concurrent": 0}, "at least 1"),
        ({"max_queued": 5}, "needs max_concurrent"),
    ],
)
def test_a_bad_option_is_refused_at_decoration(options, message):
    with pytest.raises(ConfigError, match=message):
        Cache("memory://").cached(60, name="page", **options)(lambda: 1)
