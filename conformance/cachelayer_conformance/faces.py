"""One way to write a test for both sync and async callers.

A test calls a `Face` from plain threads. The async face sends each call to an event loop, and runs
loaders in threads so that a paused one leaves the loop free.
"""

import asyncio
import functools
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

from cachelayer_conformance.races import PATIENCE


class LoopThread:
    def __init__(self):
        ready = threading.Event()

        async def serve():
            self.loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
            self.loop.set_default_executor(ThreadPoolExecutor(64))
            ready.set()
            await self._stop.wait()

        self._thread = threading.Thread(target=lambda: asyncio.run(serve()), daemon=True)
        self._thread.start()
        ready.wait()

    def blocking(self, function):
        async def on_loop(args, kwargs):
            result = function(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        def call(*args, **kwargs):
            return asyncio.run_coroutine_threadsafe(on_loop(args, kwargs), self.loop).result(2 * PATIENCE)

        return call

    def close(self):
        self.loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()


class AsyncFace:
    def __init__(self, cache, loop):
        self._cache, self._loop = cache, loop

    def __getattr__(self, name):
        method = getattr(self._cache.aio, name, None)
        if inspect.iscoroutinefunction(method):
            return self._loop.blocking(method)
        return getattr(self._cache, name)

    def get_or_load(self, key, loader, *args, **kwargs):
        load = functools.partial(asyncio.to_thread, loader)
        return self._loop.blocking(self._cache.aio.get_or_load)(key, load, *args, **kwargs)

    def cached(self, *args, **options):
        return functools.partial(self._decorate, self._cache.cached(*args, **options))

    def cached_batch(self, *args, **options):
        return functools.partial(self._decorate, self._cache.cached_batch(*args, **options))

    def _decorate(self, decorator, function):
        cached = decorator(in_thread(function))
        call = self._loop.blocking(cached)
        for name in ("invalidate", "invalidate_all", "refresh", "keep_warm", "explain", "stats"):
            if extra := getattr(cached, name, None):
                setattr(call, name, self._loop.blocking(extra))
        return call

    def table(self, kind, name, **options):
        hooks = {
            n: in_thread(f) for n, f in options.items() if n.startswith(("load", "save", "delete")) and f
        }
        return _AsyncTable(kind(self._cache, name, **options | hooks).aio, self._loop)


class _AsyncTable:
    def __init__(self, methods, loop):
        self._methods, self._loop = methods, loop

    def __getattr__(self, name):
        found = getattr(self._methods, name)
        return self._loop.blocking(found) if callable(found) else found


def in_thread(function):
    @functools.wraps(function)
    async def call(*args, **kwargs):
        return await asyncio.to_thread(function, *args, **kwargs)

    return call


def table(kind, cache, name, **options):
    """A `WriteThrough` or `WriteBehind`, with the cache's face."""
    return (
        cache.table(kind, name, **options) if isinstance(cache, AsyncFace) else kind(cache, name, **options)
    )
