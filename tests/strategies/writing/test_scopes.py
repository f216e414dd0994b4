"""Under `.aio`, a table's sync functions run in another thread, which may have another scope."""

import threading
from contextlib import nullcontext
from contextvars import ContextVar

import pytest

from cachelayer import ConfigError, WriteBehind, WriteThrough


@pytest.fixture(params=["with a default", "without a default"])
def thread_scope(request):
    local = threading.local()
    local.tenant = "north"
    if request.param == "with a default":
        return lambda: getattr(local, "tenant", "public")
    return lambda: local.tenant


@pytest.mark.parametrize("kind", [WriteThrough, WriteBehind])
async def test_a_load_in_another_scope_is_refused(open_cache, thread_scope, kind):
    cache, loads = open_cache("memory://", scope=thread_scope), []
    options = {"save": print} if kind is WriteThrough else {"save_many": print, "accept_loss": True}
    rows = kind(cache, "rows", load=lambda key: loads.append(key) or thread_scope(), ttl=60, **options)
    with rows if kind is WriteBehind else nullcontext():
        with pytest.raises(ConfigError, match=r"load was not called.*ContextVar"):
            await rows.aio.get(1)
        assert not loads
        assert rows.get(1) == "north"


@pytest.mark.parametrize("is_deferred", [False, True])
async def test_a_write_in_another_scope_is_refused(open_cache, thread_scope, is_deferred):
    cache, db = open_cache("memory://", scope=thread_scope), {1: "old"}
    rows = WriteThrough(cache, "rows", load=db.get, save=db.__setitem__, delete=db.pop, ttl=60)
    async with cache.aio.deferred() if is_deferred else nullcontext():
        with pytest.raises(ConfigError, match="save was not called"):
            await rows.aio.put(1, "new")
        with pytest.raises(ConfigError, match="delete was not called"):
            await rows.aio.delete(1)
    assert (db, rows.get(1)) == ({1: "old"}, "old")


async def test_async_functions_see_the_scope_of_the_thread(open_cache, thread_scope):
    async def load(key):
        return thread_scope()

    rows = WriteThrough(open_cache("memory://", scope=thread_scope), "rows", load=load, save=print, ttl=60)
    assert await rows.aio.get(1) == "north"


async def test_a_scope_in_a_context_variable_reaches_the_thread(open_cache):
    tenant, saves = ContextVar("tenant"), []
    cache = open_cache("memory://", scope=tenant.get)
    rows = WriteThrough(
        cache, "rows", load=lambda key: tenant.get(), save=lambda *_: saves.append(tenant.get()), ttl=60
    )
    for name in ("north", ("south", 2)):
        tenant.set(name)
        assert await rows.aio.get(1) == name
        await rows.aio.put(2, "new")
    assert saves == ["north", ("south", 2)]
