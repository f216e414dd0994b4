"""The parts of one cache, and their life: first use, close, restart and collection."""

import atexit
import random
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
from cachelayer.runtime import process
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
        self.limit = make_limit("the cache", settings.max_concurrent, settings.max_queued)
        self.hot_keys = HotKeys()
        self.by_key = Source("")
        self.functions: LRUCache[tuple[str, bytes, bool], tuple[Source, object]] = LRUCache(MAX_FUNCTIONS)
        """Each function's source, and what tells whether a namesake is the same function."""
        self.link = Link(str(settings.address), settings.timeout)
        self.lock = process.Lock()
        self._closing = process.Lock()  # Held while waiting for the follower, which may need `lock`.
        self.parts: weakref.WeakSet[Part] = weakref.WeakSet()
        self.is_on, self.pauses = settings.enabled, 0
        self.flights, self.admission, self.background = Flights(), Admission(), Background(clock)
        self._reporter = Reporter(self)
        self._open(_make_backend(settings, clock))
        process.on_restart(self._restart)
        _engines.add(self)

    @property
    def blocking(self) -> Runtime:
        """Every flow begins with one of the two runtimes, so what it then finds belongs to this process."""
        process.check()
        return self._blocking

    @property
    def asyncio(self) -> Runtime:
        process.check()
        return self._asyncio

    @property
    def backend(self) -> Backend:
        process.check()
        return self._backend

    @property
    def reporter(self) -> Reporter:
        process.check()
        return self._reporter

    def _open(self, backend: Backend) -> None:
        self._backend = backend
        self._blocking: Runtime = BlockingRuntime(backend.open(blocking=True))
        # An async store may need threads.
        self._asyncio: Runtime = AsyncioRuntime(backend.open(blocking=process.is_uwsgi_master()))
        self.switch(self.is_on)
        self._new_follower()

    def switch(self, is_on: bool) -> None:
        """While it is off, nothing is stored or found. Invalidations still go out."""
        self.is_on, self.local.enabled = is_on, is_on and self.settings.local_entries > 0
        if process.is_uwsgi_master():  # A local hit doesn't check for a fork.
            self.local.enabled = False
        for runtime in (self._blocking, self._asyncio):
            runtime.store = switched(runtime.store, is_on)
        if not is_on:
            self.local.invalidate([EVERYTHING], UNLOGGED)

    def _new_follower(self) -> None:
        self.follower = Follower(self._backend, self.link, self.local, self.flights, self._reporter)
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
                self._end_follower()
                self._new_follower()
            self._blocking.store.close()
            self._asyncio.store.close()

    def _end_follower(self) -> None:
        self._stop_follower.detach()
        self.follower.stop()
        self.follower.join(_TIMEOUTS_FOR_A_BEAT * self.settings.timeout)
        self.local.invalidate([EVERYTHING], UNLOGGED)
        self.local.position = None
        self.link.down = None

    def _restart(self, forked: bool) -> None:
        if forked:
            self._restart_in_child()
        elif self.follower.inline:  # It holds the values, and never waits.
            self.switch(self.is_on)
        else:
            self._end_follower()
            self._open(_renewed(self._backend))

    def _restart_in_child(self) -> None:
        self._stop_follower.detach()
        self.local.reset()
        self.hot_keys = HotKeys()
        for source in (self.by_key, *(source for source, _ in self.functions.values())):
            source.forget_counts()  # The parent reports those.
        self.link = Link(str(self.settings.address), self.settings.timeout, self.link.undelivered)
        self.flights, self.admission = Flights(), Admission()
        self.background = Background(self.clock, self.background.schedules)
        self._reporter = Reporter(self, self._reporter.role)
        # Finalising it would take its sockets out of the selector that the parent still uses.
        process.keep_inherited(self._asyncio.store)
        blocking, asyncio = self._blocking, self._asyncio
        self._open(_renewed(self._backend))
        # A flow that came along must not use the parent's connections either.
        blocking.store, asyncio.store = self._blocking.store, self._asyncio.store
        self._blocking, self._asyncio = blocking, asyncio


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


def _renewed(backend: Backend) -> Backend:
    """The same backend, with none of its state. So no backend has to know of forks or green threads."""
    bus = backend.context.bus
    return type(backend)(replace(backend.context, bus=bus and _renewed(bus)))


@process.on_restart
def _forget_parents_loads(forked: bool) -> None:
    if forked:
        loads.running.clear()
        _random.seed()


@atexit.register
def _stop_followers() -> None:
    """Each posts its last history, and signs off, so that no `wait=True` waits for this process."""
    process.check()
    for engine in (engines := list(_engines)):
        engine.follower.stop()
    for engine in engines:
        if not engine.link.down:
            engine.follower.join(engine.settings.timeout)
