"""Django's documented cache contract, on every backend."""

import asyncio

import pytest
from django.core.cache import caches
from django.template import engines
from django.test import override_settings
from django.utils.safestring import SafeString

from cachelayer import BackendUnavailable, ConfigError
from cachelayer.web.django import DjangoCache, backend
from cachelayer_conformance.races import eventually, joiners, results, start


@pytest.fixture
def make(namespace, cleanup):
    def make(url, prefix="", **options):
        made = DjangoCache(url, {"KEY_PREFIX": namespace + prefix, "OPTIONS": {"TIMEOUT": 5, **options}})
        cleanup.callback(made.cache.close)
        return made

    yield make
    backend._shared.clear()


@pytest.fixture(params=[0, 100], ids=["shared", "two tiers"])
def cache(make, url, request):
    return make(url, local_entries=request.param)


def life(cache, key):
    from cachelayer.backend import run
    from cachelayer.strategies.by_key import call_for

    engine = cache.cache._engine
    return run(
        engine.shared.blocking_store.claim(call_for(engine, cache.make_key(key)), b"test.0", 0, 0, True)
    ).ttl


def test_the_basic_methods(cache):
    assert (cache.get("a", 7), cache.delete("a"), cache.touch("a"), "a" in cache) == (7, False, False, False)
    assert (cache.add("a", None), cache.add("a", 2), cache.get("a", 7), "a" in cache) == (
        True,
        False,
        None,
        True,
    )
    assert (cache.get_or_set("a", 3), cache.delete("a"), cache.get_or_set("a", lambda: 4)) == (None, True, 4)
    assert (cache.incr("a"), cache.decr("a", 7), cache.get("a")) == (5, -2, -2)
    with pytest.raises(ValueError, match="not found"):
        cache.incr("missing")
    assert cache.set_many({"b": [1], "any key\n" * 50: 2}) == []
    assert cache.get_many(["b", "c", "any key\n" * 50]) == {"b": [1], "any key\n" * 50: 2}
    assert (cache.incr_version("b"), cache.get("b"), cache.get("b", version=2)) == (2, None, [1])
    cache.delete_many(["a"])
    assert (cache.get("a"), cache.add("a", 1)) == (None, True)


def test_timeouts(cache):
    cache.set_many({"default": 1, "zero": 1, "touched": 1})
    cache.set("never", 1, None)
    cache.set("zero", 2, 0)
    assert (cache.add("zero", 3, 0), cache.get_or_set("zero", 4, 0), cache.get("zero")) == (True, 4, None)
    assert (cache.touch("touched", 5000), cache.incr("touched"), cache.incr("default")) == (True, 2, 2)
    assert 280 < life(cache, "default") <= 300.01 < 4980 < life(cache, "touched") <= 5000.01
    assert life(cache, "never") > 9 * 365 * 86_400
    assert (cache.touch("never", 0), cache.get("never")) == (True, None)


def test_add_incr_and_delete_are_atomic(make, url):
    workers = [make(url, local_entries=number) for number in range(100, 104)] * 2
    for round_ in range(5):
        assert sum(results([start(worker.add, f"lock{round_}", 0) for worker in workers])) == 1
        assert sum(results([start(worker.delete, f"lock{round_}") for worker in workers])) == 1
    workers[0].set("count", 0)
    counts = results([start(lambda w=worker: [w.incr("count") for _ in range(15)]) for worker in workers])
    assert sorted(count for some in counts for count in some) == list(range(1, 121))
    eventually(lambda: {worker.get("count") for worker in workers} == {120})


def test_get_or_set_loads_once_and_a_delete_beats_it(cache, origin):
    gate = origin.pause()
    calls = [start(cache.get_or_set, "key", origin.read) for _ in range(4)]
    eventually(lambda: joiners(cache.cache) == 3)
    gate.open()
    assert (results(calls), origin.loads) == (["old"] * 4, 1)
    gate = origin.pause()
    late = start(cache.get_or_set, "other", origin.read)
    gate.wait()
    cache.delete("other")
    gate.open()
    assert (late.result(), cache.get("other")) == ("old", None)


async def test_the_async_methods(make, shared_redis):
    cache = make(shared_redis.url)
    assert (await cache.aadd("n", 0), await cache.aget_or_set("m", lambda: 1)) == (True, 1)
    assert sorted(await asyncio.gather(*[cache.aincr("n") for _ in range(9)])) == list(range(1, 10))
    await cache.aset_many({"a": 1, "b": 2})
    await cache.adelete_many(["a"])
    assert (await cache.aget_many(["a", "b"]), await cache.aget("n"), await cache.adecr("n")) == (
        {"b": 2},
        9,
        8,
    )


def test_models_are_pickled_under_the_secret_key_and_clear_keeps_to_its_prefix(make, shared_redis):
    from django.contrib.contenttypes.models import ContentType

    cache, neighbour = make(shared_redis.url), make(shared_redis.url, "other")
    cache.set("rows", ContentType.objects.order_by("pk"))
    neighbour.set("text", SafeString("<b>"))
    assert list(cache.get("rows")) == list(ContentType.objects.order_by("pk")) != []
    with override_settings(SECRET_KEY="another"):
        assert make(shared_redis.url).get("rows") is None
    cache.clear()
    assert (cache.get("rows"), type(neighbour.get("text"))) == (None, SafeString)


def test_sessions_and_template_fragments(shared_redis, namespace, cleanup):
    from django.contrib.sessions.backends.cache import SessionStore

    default = {
        "BACKEND": "cachelayer.web.django.DjangoCache",
        "LOCATION": shared_redis.url,
        "KEY_PREFIX": namespace,
    }
    with override_settings(CACHES={"default": default}):
        cleanup.callback(caches["default"].cache.close)
        assert start(lambda: caches["default"].cache).result() is caches["default"].cache
        (session := SessionStore())["cart"] = [1]
        session.save()
        assert SessionStore(session.session_key)["cart"] == [1]
        fragment = engines["django"].from_string("{% load cache %}{% cache 60 part %}<{{ n }}>{% endcache %}")
        assert [fragment.render({"n": n}) for n in (1, 2)] == ["<1>", "<1>"]
        assert caches["default"].cache.stats().local_entries == 0


def test_without_the_server_reads_go_on_and_nothing_pretends_to_be_atomic(make, server):
    cache = make(server.url)
    cache.set("key", 1)
    server.kill()
    assert (cache.get("key"), cache.get_or_set("key", 2), cache.touch("key"), cache.delete("key")) == (
        None,
        2,
        False,
        False,
    )
    for atomic in (cache.add, cache.incr):
        with pytest.raises(BackendUnavailable):
            atomic("key", 1)
    server.start()
    eventually(lambda: not cache.cache._engine.shared.health.down)


def test_another_backends_options_are_refused(make):
    with pytest.raises(ConfigError, match="client_class"):
        make("memory://", CLIENT_CLASS="django_redis.client.DefaultClient")


def test_a_key_is_never_missing_while_it_is_set(make, url):
    cache = make(url)
    cache.set("session", 0)
    writing = start(lambda: [cache.set("session", number) for number in range(100)])
    while not writing.done():
        assert cache.get("session") is not None and not cache.add("session", "new")
    assert len(writing.result()) == 100 and cache.get("session") == 99


def test_a_key_from_get_or_set_outlasts_the_keys_that_it_was_made_from(cache):
    def issue():
        cache.set("issued", cache.get("issued") + 1)
        return cache.get("rate", 1) * 100

    cache.set("issued", 0)
    assert cache.get_or_set("quote", issue) == cache.get("quote") == 100
    cache.set("rate", 2)
    assert cache.incr("quote") == 101
