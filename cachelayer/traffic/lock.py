"""`Lock`: one holder among all processes, with a token that lets a database tell the latest."""

import asyncio
import os
import threading
import time
from collections.abc import Hashable
from datetime import timedelta
from functools import cached_property
from math import inf

from cachelayer.backend import run
from cachelayer.backend.traffic import SECOND, Taken
from cachelayer.cache import Cache
from cachelayer.errors import CacheError, ConfigError, LockLost, LockTimeout
from cachelayer.logs import log
from cachelayer.runtime import process
from cachelayer.runtime.renewer import Renewal
from cachelayer.runtime.runtimes import Runtime
from cachelayer.traffic.home import FORMAT, read_name
from cachelayer.traffic.lock_servers import LockServer, server_for
from cachelayer.units import Duration, to_seconds

_SHORTEST_TTL = 0.1
_RENEWALS_PER_TTL = 3
_LONGEST_RETRYING = 10.0
_OWN: Duration = "the lock's own"


class Lock:
    """On a cache's server, or on an etcd URL. It isn't reentrant, and any number of threads may share it.

    It is renewed while it is held, so `ttl` is how long a dead holder blocks the others. `timeout` is how
    long to wait for it: 0 tries once, and None waits for ever.
    """

    def __init__(
        self, where: Cache | str, name: str, ttl: Duration = 10, *, timeout: Duration | None = 60
    ) -> None:
        self.name, self._key = name, (f"m{FORMAT}:" + read_name(name, "a lock's name")).encode()
        self._ttl, self._timeout = to_seconds(ttl, "ttl"), _read_timeout(timeout)
        if self._ttl < _SHORTEST_TTL:
            raise ConfigError(f"ttl={ttl!r} leaves no time to renew the lock: give at least 100 ms")
        self._server = server_for(where)
        self._ttl = max(self._ttl, self._server.shortest_ttl)
        self._entered: dict[Held, Hashable] = {}
        self.aio = AsyncLock(self)

    def acquire(self, timeout: Duration | None = _OWN) -> "Held":
        """Raises `LockTimeout`, or `BackendUnavailable`."""
        return run(self._acquire(self._server.blocking, timeout))

    async def _acquire(self, runtime: Runtime, timeout: Duration | None) -> "Held":
        server, seconds = self._server, self._timeout if timeout is _OWN else _read_timeout(timeout)
        give_up = time.monotonic() + seconds
        while True:
            held = Held(self)
            with server.listening(self._key) as released:
                try:
                    answer = await server.acquire(runtime, self._key, held._owner, round(self._ttl * SECOND))
                    if not isinstance(answer, Taken) and not held.lost:
                        held.token = answer
                        held._renewal.start_after(self._ttl / _RENEWALS_PER_TTL)
                        server.counts["acquired"] += 1
                        return held
                except BaseException:  # It may have been granted all the same.
                    held._abandon()
                    raise
                if not isinstance(answer, Taken):  # It took so long that it may have ended already.
                    held._abandon()
                    answer = Taken(self._ttl)
                if (left := give_up - time.monotonic()) <= 0:
                    server.counts["timed_out"] += 1
                    raise LockTimeout(f"the lock {self.name!r} was still held by another after {seconds:g} s")
                await server.wait(runtime, self._key, released, min(left, answer.ask_again_in))

    def __enter__(self) -> "Held":
        self._entered[held := self.acquire()] = _caller()
        return held

    def __exit__(self, error: object, *_: object) -> None:
        if held := self._leave():
            run(held._release(self._server.blocking, bool(error)))

    async def __aenter__(self) -> "Held":
        self._entered[held := await self.aio.acquire()] = _caller()
        return held

    async def __aexit__(self, error: object, *_: object) -> None:
        if held := self._leave():
            await held._release(self._server.asyncio, bool(error))

    def _leave(self) -> "Held | None":
        """Several are inside only after a loss. A block may end in another thread than it began in."""
        caller = _caller()
        entered = {each: by for each, by in self._entered.copy().items() if each._process.is_this_process()}
        held = next((each for each in entered if entered[each] == caller), next(iter(entered), None))
        if held:
            del self._entered[held]
        return held


class AsyncLock:
    """`Lock`'s method, awaited."""

    def __init__(self, lock: Lock) -> None:
        self._lock = lock

    async def acquire(self, timeout: Duration | None = _OWN) -> "Held":
        return await self._lock._acquire(self._lock._server.asyncio, timeout)


class Held:
    """A thread renews it, so a busy event loop doesn't get in the way."""

    token = 0
    """Above that of every earlier holder."""

    def __init__(self, lock: Lock) -> None:
        self._server: LockServer = lock._server
        self._name, self._key, self._ttl = lock.name, lock._key, lock._ttl
        self._owner, self._process = os.urandom(8).hex()[:15].encode(), process.Owner()
        self._until = self._server.clock() + self._ttl
        self._is_lost = self._is_finished = False
        self._renewal = Renewal(self._renew, self._unlock_in_thread, min(self._ttl, _LONGEST_RETRYING))

    @property
    def aio(self) -> "AsyncHeld":
        return AsyncHeld(self)

    @property
    def lost(self) -> bool:
        """Whether another may hold it by now. This asks no server, and False is no proof: use the token."""
        is_over = (
            self._renewal.is_stopped or self._renewal.got_no_thread or not self._process.is_this_process()
        )
        return self._is_lost or is_over or self._server.clock() >= self._until

    def check(self) -> None:
        """Raise `LockLost` if it is `lost`."""
        if self.lost:
            raise LockLost(f"the lock {self._name!r} is no longer held")

    def release(self) -> None:
        """Raises `LockLost` if it wasn't held all the while."""
        run(self._release(self._server.blocking, False))

    @cached_property
    def _thread_runtime(self) -> Runtime:
        """The renewal's thread keeps its first runtime, whose connections still work after gevent's patch."""
        return self._server.blocking

    def _renew(self) -> float | None:
        server, sent, pause = self._server, self._server.clock(), self._ttl / _RENEWALS_PER_TTL
        try:
            is_held = sent < self._until and run(
                server.extend(self._thread_runtime, self._key, self._owner, round(self._ttl * SECOND))
            )
        except CacheError:
            return pause / 10
        if not is_held:
            self._is_lost = True
            return None
        self._until = sent + self._ttl
        return pause

    def _abandon(self) -> None:
        """Have it released, for a caller that can't wait for the server."""
        self._is_finished = True
        self._renewal.release_in_background()

    def _unlock_in_thread(self) -> bool:
        return run(self._unlock(self._thread_runtime))

    async def _unlock(self, runtime: Runtime) -> bool:
        """Return False if the server didn't answer. The first attempt decides whether the lock was lost."""
        server = self._server
        try:
            was_held, is_answered = await server.extend(runtime, self._key, self._owner, 0), True
        except CacheError:
            was_held, is_answered = server.clock() < self._until, False
        if not self._is_finished:
            self._is_finished, self._is_lost = True, self._is_lost or not was_held
            if self._is_lost:
                server.counts["lost"] += 1
                log.warning("the lock %r was lost", self._name)
        return is_answered

    async def _release(self, runtime: Runtime, is_failing: bool) -> None:
        # A forked child doesn't hold its parent's lock.
        if self._renewal.is_stopped or not self._process.is_this_process():
            return
        if self._renewal.stop():
            await self._renewal.wait_until_ended(runtime)
        else:
            is_answered = False
            try:
                is_answered = await self._unlock(runtime)
            finally:
                if not is_answered:  # The server is away, or this call was cancelled.
                    self._abandon()
        if (self._is_lost or self._renewal.got_no_thread) and not is_failing:
            raise LockLost(
                f"the lock {self._name!r} was lost before its release: another may have held it too"
            )


class AsyncHeld:
    """`Held`'s method, awaited."""

    def __init__(self, held: Held) -> None:
        self._held = held

    async def release(self) -> None:
        await self._held._release(self._held._server.asyncio, False)


def _read_timeout(timeout: Duration | None) -> float:
    return (
        inf
        if timeout is None
        else 0
        if timeout in (0, "0", "0s", timedelta())
        else to_seconds(timeout, "timeout")
    )


def _caller() -> Hashable:
    return asyncio.current_task() if asyncio._get_running_loop() else threading.get_ident()
