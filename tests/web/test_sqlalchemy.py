import sys

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from cachelayer import BackendUnavailable
from cachelayer.web.sqlalchemy import on_commit
from tests.support.servers import free_port


@pytest.mark.parametrize("ending", ["commit", "rollback"])
def test_invalidation_waits_for_the_outermost_transaction(cache, ending, cleanup):
    cleanup.callback((engine := create_engine("sqlite://")).dispose)
    with Session(engine) as session:
        for _ in range(2):
            cache.set("key", 1, 60)
            with session.begin_nested(), on_commit(cache, session):
                cache.delete("key")
            assert cache.get("key") == 1
            getattr(session, ending)()
            assert cache.get("key") is None


async def test_an_async_session(open_cache, shared_redis):
    cache, engine = open_cache(shared_redis.url), create_async_engine("sqlite+aiosqlite://")
    await cache.aio.set("key", 1, 60, tags=["tag"])
    async with AsyncSession(engine) as session:
        await session.execute(text("SELECT 1"))
        with on_commit(cache, session, wait=True):
            await cache.aio.invalidate_tags("tag")
        assert await cache.aio.get("key") == 1
        await session.commit()
        assert await cache.aio.get("key") is None
    await engine.dispose()


def test_one_unconfirmed_invalidation_does_not_lose_the_others(open_cache, cleanup, monkeypatch):
    monkeypatch.setitem(sys.modules, "greenlet", None)  # A plain `Session` doesn't need it.
    cleanup.callback((engine := create_engine("sqlite://")).dispose)
    cache = open_cache(f"redis://127.0.0.1:{free_port()}")
    with Session(engine) as session:
        session.begin()
        for key in "ab":
            with on_commit(cache, session, wait=True):
                cache.delete(key)
        with pytest.raises(BackendUnavailable):
            session.commit()
    assert set(cache._engine.shared.health.undelivered) == {b"k:a", b"k:b"}
