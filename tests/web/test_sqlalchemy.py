import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from cachelayer.web.sqlalchemy import on_commit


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
