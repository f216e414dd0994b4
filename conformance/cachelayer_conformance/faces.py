"""One way to write a test for both sync and async callers.

A test calls a `Face` from plain threads. The async face sends each call to an event loop, and runs
loaders in threads so that a paused one leaves the loop free.
"""

import asyncio
import functools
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
        def call(*args, **kwargs):
            return asyncio.run_coroutine_threadsafe(function(*args, **kwargs), self.loop).result(2 * PATIENCE)

        return call

    def close(self):
        self.loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()


class AsyncFace:
    def __init__(self, cache, loop):
        self._cache, self._loop = cache, loop

    def __getattr__(self, name):
        method = getattr(self._cache.aio, name, None)
        if asyncio.iscoroutinefunction(method):
            return self._loop.blocking(method)
        return getattr(self._cache, name)

    def get_or_load(self, key, loader, *args, **kwargs):
        load = functools.partial(asyncio.to_thread, loader)
        return self._loop.blocking(self._cache.aio.get_or_load)(key, load, *args, **kwargs)

    def cached(self, *args, **options):
        def decorate(function):
            @functools.wraps(function)
            async def in_thread(*args, **kwargs):
                return await asyncio.to_thread(function, *args, **kwargs)

            cached = self._cache.cached(*args, **options)(in_thread)
            call = self._loop.blocking(cached)
            for name in ("invalidate", "invalidate_all", "refresh"):
                setattr(call, name, self._loop.blocking(getattr(cached, name)))
            call.explain, call.stats = cached.explain, cached.stats
            return call

        return decorate
