import threading

import pytest

from cachelayer import Cache, ConfigError, Counter, UncacheableArgument
from cachelayer_conformance.races import refreshes_end
from cachelayer_conformance.scopes import as_tenant, tenant


def test_methods_keep_both_their_subclass_and_their_scope():
    cache = Cache("memory://", scope="cachelayer_conformance.scopes:tenant.get")

    class Base:
        @cache.cached(60, ignore=["self"])
        def who(self):
            return type(self).__name__, tenant.get()

    class Derived(Base):
        pass

    asked = [(cls.__name__, name) for cls in (Base, Derived) for name in "ab"]
    assert [as_tenant(name, cls().who) for cls in (Base, Derived) for name in "ab"] == asked


def test_counters_and_invalidations_need_no_scope():
    cache = Cache("memory://", scope=tenant.get)
    counter, function = Counter(cache, "visits"), cache.cached(60)(lambda: 1)
    as_tenant("north", counter.add)
    counter.add()
    assert (counter.value(), function.invalidate(), cache.delete("key")) == (2, True, True)
    with pytest.raises(LookupError):
        function()


def test_a_scope_kept_in_a_thread_is_refreshed_by_its_caller(open_cache, clock):
    local = threading.local()
    cache = open_cache("memory://", scope=lambda: getattr(local, "name", "public"), clock=clock)

    @cache.cached(10, stale_while_revalidate=100)
    def greeting():
        return getattr(local, "name", "public"), clock.now

    local.name = "north"
    old = greeting()
    clock.now += 11
    assert greeting() == old
    refreshes_end(cache)
    assert greeting() == ("north", clock.now)
    assert greeting.stats().errors == 0


async def _awaited(): ...


@pytest.mark.parametrize("scope", ["north", "os.nothing", 7, lambda request: 1, _awaited])
def test_a_scope_must_be_a_function_of_no_arguments(scope):
    with pytest.raises(ConfigError, match="scope must be a plain function of no arguments"):
        Cache("memory://", scope=scope)


def test_a_scope_that_cannot_be_keyed_says_so():
    with pytest.raises(UncacheableArgument, match="what scope= gave can't be part of a key"):
        Cache("memory://", scope=object).cached(60)(lambda: 1)()
