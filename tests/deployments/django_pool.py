"""A program that takes connections from Django's pool in each kind of background work, and counts them."""

import asyncio
import sys
import threading
import time
from contextlib import suppress
from itertools import count

import django
from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from django.conf import settings
from django.db import connection, connections

from cachelayer import Cache, WriteBehind, WriteThrough
from cachelayer.testing import Clock

DATABASE = {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", "USER": "postgres"}
DATABASE |= {"HOST": "127.0.0.1", "PORT": sys.argv[1]}
POOLED = DATABASE | {"OPTIONS": {"pool": {"min_size": 2, "max_size": 2, "timeout": 10}}}
settings.configure(DATABASES={"default": POOLED, "persistent": DATABASE | {"CONN_MAX_AGE": None}})
django.setup()

clock, numbers, persistent = Clock(), count(), []
cache = Cache("memory://", clock=clock, jitter=0)


def query(*_):
    with connection.cursor() as cursor:
        cursor.execute("SELECT %s", [next(numbers)])
        return cursor.fetchone()[0]


def until(condition):
    give_up = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < give_up, connection.pool.get_stats()
        time.sleep(0.005)


def check_the_pool_is_full():
    until(lambda: connection.pool.get_stats()["pool_available"] == 2)


def refreshes():
    @cache.cached(10, stale_while_revalidate=60)
    def read():
        if threading.current_thread() is not threading.main_thread():
            connections["persistent"].ensure_connection()
            persistent.append(connections["persistent"].connection)
        return query()

    read(), connection.close()
    for _ in range(5):
        clock.advance(11)
        old = read()
        until(lambda old=old: read() != old)
    until(lambda: len(persistent) == 5 and all(each.closed for each in persistent))


def schedules():
    read = cache.cached(10, refresh_ahead=0.5, name="warm")(query)
    schedule = read.keep_warm()
    until(lambda: read.stats().results)
    check_the_pool_is_full()
    schedule.stop()


def flushes():
    with WriteBehind(cache, "behind", load=query, save_many=query, ttl=60, accept_loss=True) as rows:
        rows.put("key", 1), rows.flush()
        check_the_pool_is_full()


def middleware(view):
    return async_to_sync(view)()


async def request(work, has_middleware=False):
    """As Django's ASGI handler does it."""

    async def view():
        result = await work
        await asyncio.sleep(0)  # A refresh begins.
        await sync_to_async(query)()
        return result

    async with ThreadSensitiveContext():
        try:
            return await (sync_to_async(middleware)(view) if has_middleware else view())
        finally:
            await sync_to_async(connections.close_all)()


async def async_refreshes():
    may_load = asyncio.Event()

    @cache.cached(10, stale_while_revalidate=60, name="async")
    async def read():
        await may_load.wait()
        return await sync_to_async(query)()

    may_load.set()
    await request(read())
    for has_middleware in [False, True] * 3:
        clock.advance(11), may_load.clear()
        old = await request(read(), has_middleware)
        may_load.set()
        while await request(read()) == old:
            await asyncio.sleep(0.005)


async def loads_of_cancelled_requests():
    began, may_load = asyncio.Event(), asyncio.Event()

    @cache.cached(60, name="cancelled")
    async def read():
        began.set()
        await may_load.wait()
        return await sync_to_async(query)()

    task = asyncio.create_task(request(read()))
    await began.wait()
    task.cancel()
    with suppress(asyncio.CancelledError):
        await task
    may_load.set()
    await asyncio.to_thread(until, lambda: read.stats().results)


async def sync_callbacks():
    rows = WriteThrough(cache, "through", load=query, save=query, ttl=60)
    await rows.aio.get("key"), await rows.aio.put("key", 1)


async def async_flushes():
    async def save(values):
        await sync_to_async(query)()

    async with WriteBehind(cache, "async", load=query, save_many=save, ttl=60, accept_loss=True) as rows:
        await rows.aio.put("key", 1), await rows.aio.flush()
        await asyncio.to_thread(check_the_pool_is_full)


async def main():
    for work in (async_refreshes, loads_of_cancelled_requests, sync_callbacks, async_flushes):
        await work()
        await asyncio.to_thread(check_the_pool_is_full)


for work in (refreshes, schedules, flushes):
    work()
    check_the_pool_is_full()
asyncio.run(main())
connection.close_pool()
