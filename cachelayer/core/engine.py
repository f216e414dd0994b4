"""The parts of one cache, and their life: first use, close, fork and collection."""

import atexit
import os
import random
import threading
import weakref
from collections.abc import Callable, Collection
from dataclasses import replace

from cachetools import LRUCache

from cachelayer.backend import EVERYTHING, Address, Backend, Context
from cachelayer.config import Settings
from cachelayer.core import loads
from cachelayer.core.admission import Admission, Turn, make_limit
from cachelayer.core.background import Background
from cachelayer.core.calls import Policy, Source
from cachelayer.core.codec import Codec
from cachelayer.core.flights import Flight, Flights
from cachelayer.core.follower import Follower
from cachelayer.core.hot_keys import HotKeys
from cachelayer.core.link import Link
from cachelayer.core.local import UNLOGGED, LocalTier
from cachelayer.core.reporter import Part, Reporter
from cachelayer.core.runtime import AsyncioRuntime, BlockingRuntime, Runtime
from cachelayer.core.switch import switched
from cachelayer.errors import BackendUnavailable
from cachelayer.urls import find_backend

MAX_FUNCTIONS = 10_000
_TIMEOUTS_FOR_A_BEAT = 4

_random = random.Random()  # The program's own sequence is left alone.
_engines: weakref.WeakSet["Engine"] = weakref.WeakSet()


class Engine:
    def __init__(self, settings: Settings, clock: Callable[[], float]) -> None:
        self.settings = settings
        self.clock = clock
        self.local = LocalTier(settings.local_entries, settings.local_bytes, clock)
        self.codec = Codec(settings.namespace, settings.pickle_secret)
        self.backend = _make_backend(settings, clock)
        self.limit = make_limit("the cache", settings.max_concurrent, settings.max_queued)
        self.hot_keys = HotKeys()
        self.by_key = Source("")
        self.functions: LRUCache[tuple[str, bytes, bool], tuple[Source, object]] = LRUCache(MAX_FUNCTIONS)
        """Each function's source, and what tells whether a namesake is the same function."""
        self.link = Link(str(settings.address), settings.timeout)
        self.parts: weakref.WeakSet[Part] = weakref.WeakSet()
        self.is_on, self.pauses = settings.enabled, 0
        self._begin_process()
        _engines.add(self)

    def _begin_process(self) -> None:
        self.lock = threading.Lock()
        self._closing = threading.Lock()  # Held while waiting for the follower, which may need `lock`.
        self.flights = Flights()
        self.admission = Admission()
        self.background = Background(self.clock)
        self.blocking: Runtime = BlockingRuntime(self.backend.open(blocking=True))
        self.asyncio: Runtime = AsyncioRuntime(self.backend.open(blocking=False))
        self.reporter = Reporter(self)
        self.switch(self.is_on)
        self._new_follower()

    def switch(self, is_on: bool) -> None:
        """While it is off, nothing is stored or found. Invalidations still go out."""
        self.is_on, self.local.enabled = is_on, is_on and self.settings.local_entries > 0
        for runtime in (self.blocking, self.asyncio):
            runtime.store = switched(runtime.store, is_on)
        if not is_on:
            self.local.invalidate([EVERYTHING], UNLOGGED)

    def _new_follower(self) -> None:
        self.follower = Follower(self.backend, self.link, self.local, self.flights, self.reporter)
        self._stop_follower = weakref.finalize(self, self.follower.stop)
        self._stop_follower.atexit = False  # The program's own exit handlers may still need it.

    def register(self, source: Source, variant: bytes, identity: object) -> tuple[Source, object]:
        """Return the source and the identity of the first function that had this name and variant."""
        with self.lock:
            return self.functions.setdefault((source.name, variant, source.copy), (source, identity))

    def jittered(self, ttl: float) -> float:
        """A little shorter, so that entries filled together don't expire together."""
        return ttl * (1 - self.settings.jitter * _random.random())

    def turn(self, runtime: Runtime, policy: Policy, flights: Collection[Flight]) -> Turn | None:
        """A load's way to a place, or None if no limit applies to it."""
        if not (policy.limit or self.limit):
            return None
        limits = tuple(filter(None, (policy.limit, self.limit)))
        return Turn(self.admission, limits, flights, runtime.loop())

    async def warm_up(self, runtime: Runtime) -> None:
        """Start following the log, so that even the first result can be kept locally."""
        follower = self.follower
        if not follower.start():
            return
        await runtime.wait(follower.ready, _TIMEOUTS_FOR_A_BEAT * self.settings.timeout)
        if not follower.ready.is_set:  # No socket timeout covers a name look-up that hangs.
            self.link.failed(
                BackendUnavailable(f"{self.settings.address}: no connection yet"), conclusive=True
            )
            follower.ready.set()

    async def reach(self, runtime: Runtime) -> None:
        """Raises at once during an outage, whose end only the follower notices."""
        if not self.follower.ready.is_set:
            await self.warm_up(runtime)
        self.link.check_up()

    async def close(self, runtime: Runtime) -> None:
        """Deliver what is undelivered, and release the thread and the connections. Later use starts anew."""
        try:
            await self.background.finish(runtime, self.settings.timeout)
            await self.link.replay(runtime.store)
        except BackendUnavailable as error:
            raise BackendUnavailable(f"some invalidations are still undelivered: {error}") from None
        finally:
            await runtime.offload(self._release)

    def _release(self) -> None:
        with self._closing:
            if not self.follower.inline:
                self._stop_follower.detach()
                self.follower.stop()
                self.follower.join(_TIMEOUTS_FOR_A_BEAT * self.settings.timeout)
                self.local.invalidate([EVERYTHING], UNLOGGED)
                self.local.position = None
                self.link.down = None
                self._new_follower()
            self.blocking.store.close()
            self.asyncio.store.close()

    def _after_fork(self) -> None:
        self._stop_follower.detach()  # The feed's socket is still the parent's.
        self.local.reset()
        self.hot_keys = HotKeys()
        for source in (self.by_key, *(source for source, _ in self.functions.values())):
            source.forget_counts()  # The parent reports those.
        self.link = Link(str(self.settings.address), self.settings.timeout, self.link.undelivered)
        self._begin_process()


def _make_backend(settings: Settings, clock: Callable[[], float]) -> Backend:
    context = Context(
        settings.address,
        settings.namespace,
        settings.timeout,
        settings.max_staleness,
        settings.local_entries > 0,
        settings.local_bytes,
        clock,
        tracking=settings.bus == "tracking",
    )
    if isinstance(bus := settings.bus, Address):
        context = replace(context, bus=find_backend(bus.scheme)(replace(context, address=bus)))
    return settings.backend(context)


def _after_fork() -> None:
    loads.running.clear()
    _random.seed()
    for engine in list(_engines):
        engine._after_fork()


@atexit.register
def _stop_followers() -> None:
    """Each posts its last history, and signs off, so that no `wait=True` waits for this process."""
    for engine in (engines := list(_engines)):
        engine.follower.stop()
    for engine in engines:
        if not engine.link.down:
            engine.follower.join(engine.settings.timeout)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
