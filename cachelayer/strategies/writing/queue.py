"""The flows behind `WriteBehind`, and the life of its flusher in this process."""

import threading
import time
from collections.abc import Awaitable, Callable, Hashable, Iterable
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from typing import Any

from cachelayer.backend import run
from cachelayer.backend.journal import Journal, Journals
from cachelayer.backend.threaded import in_threads
from cachelayer.core.invalidation import apply_own, invalidate_now
from cachelayer.core.reporter import Metrics
from cachelayer.errors import (
    BackendUnavailable,
    ConfigError,
    FlushTimeout,
    Overloaded,
    UncacheableArgument,
    UncacheableValue,
)
from cachelayer.local.entries import Call
from cachelayer.runtime import process
from cachelayer.runtime.runtimes import Runtime, Signal
from cachelayer.shared.health import BATCH
from cachelayer.strategies.by_key import listed
from cachelayer.strategies.writing import records
from cachelayer.strategies.writing.flusher import Flusher, Plan
from cachelayer.strategies.writing.rows import DELETED, Rows, Shape
from cachelayer.units import Duration, to_positive, to_seconds

_MAX_RECORD_BYTES = 32 * 2**20
_SHORTEST_POLL, _LONGEST_POLL = 0.001, 0.05
_WORKER_CHECKS_EVERY = 1.0


@dataclass(frozen=True)
class DeadLetter:
    """A write that was given up. It stays in the journal until it is replayed, discarded or overwritten."""

    key: Any
    """None, like `value`, if this process can't read the write."""
    value: Any
    is_delete: bool
    error: str


@dataclass(frozen=True)
class Backlog:
    writes: int
    oldest: float
    """Seconds since the oldest of them."""
    dead_letters: int


@dataclass(frozen=True)
class Intake:
    max_pending: int
    max_wait: float
    background: bool


class Queue(Rows):
    def __init__(
        self, shape: Shape, plan: Plan, intake: Intake, open_journals: Callable[[], Journals]
    ) -> None:
        super().__init__(shape)
        self._plan, self._intake, self._open_journals = plan, intake, open_journals
        self._saver = next(
            (c for c in (plan.delete_many, plan.save_many) if c and c.is_async), plan.save_many
        )
        process.check()
        self._journals, self._lock = open_journals(), threading.RLock()
        self._flusher: Flusher | None = None
        self._workers: set[Signal] = set()
        process.on_restart(self._restart)
        with suppress(BackendUnavailable):  # Then the first write checks it.
            run(self._journals.blocking.check())
        with self.engine.lock:
            self.engine.parts.add(self)

    def metrics(self) -> Metrics:
        status = run(self._journal(self.engine.blocking).status())
        shared = {"backlog": status.backlog, "oldest_seconds": status.age, "dead_letters": status.dead}
        return Metrics("write-behind", self.name, {}, shared)

    def _restart(self, forked: bool) -> None:
        old, flusher = self._journals, self._flusher
        if not forked and getattr(old.blocking, "is_in_memory", False):
            self._journals = Journals(old.blocking, in_threads(old.blocking))
        else:
            self._journals = self._open_journals()
        self._lock, self._flusher = threading.RLock(), None
        if forked:
            process.keep_inherited(old.asyncio)
            self._workers = set()
        elif flusher and not flusher.stopping.is_set:
            flusher.stop()
            if not self._saver.is_async:
                run(self.engine.blocking.wait(flusher.ended, self._intake.max_wait))
                if self._intake.background:
                    self._running_flusher(self.engine.blocking)

    def _usable_journals(self) -> Journals:
        """An async journal may need threads, which a uWSGI master mustn't have."""
        journals = self._journals
        return journals._replace(asyncio=journals.blocking) if process.is_uwsgi_master() else journals

    def _journal(self, runtime: Runtime) -> Journal:
        return self._usable_journals().asyncio if runtime.loop() else self._journals.blocking

    def _flushes_in_background(self) -> bool:
        """A uWSGI master can keep no thread, so there a write waits for its flush."""
        return self._intake.background and not process.is_uwsgi_master()

    def _running_flusher(self, runtime: Runtime) -> Flusher:
        """It begins at first use, not before: a server that forks its workers should do so without it."""
        with self._lock:
            if not (flusher := self._flusher) or flusher.stopping.is_set:
                self._saver.check(runtime)
                home = self.engine.asyncio if self._saver.is_async else self.engine.blocking
                self._flusher = flusher = Flusher(self.engine, self._plan, home, self._usable_journals())
                # It saves everyone's writes, so it mustn't see this caller's context variables.
                Context().run(home.spawn_here, flusher.run(), flusher.end)
            return flusher

    async def read(self, runtime: Runtime, key: object, frozen: Hashable) -> Any:
        if self._flushes_in_background() and (runtime.loop() or not self._saver.is_async):
            self._running_flusher(runtime)
        return await super().read(runtime, key, frozen)

    async def fetch(self, runtime: Runtime, call: Call, load: Callable[[], Awaitable[Any]]) -> Any:
        if record := await self._journal(runtime).latest(call.key):
            write = records.decode(self.engine.codec, call.key, record)
            if self.name_of(write.key) != call.key:
                raise BackendUnavailable(f"the journal of {self.name!r} answered with another key's write")
            return None if write.value is DELETED else write.value
        return await load()

    async def write(self, runtime: Runtime, key: object, value: object) -> bool:
        engine, intake, journal, name = self.engine, self._intake, self._journal(runtime), self.name_of(key)
        if value is DELETED and self._plan.delete_many is None:
            raise ConfigError(f"the WriteBehind {self.name!r} was given no delete_many=")
        try:
            hash(key)
        except TypeError as error:
            raise UncacheableArgument(f"a key of {self.name!r} must be fit for a dict: {error}") from None
        if len(record := records.encode(engine.codec, name, key, value)) > _MAX_RECORD_BYTES:
            raise UncacheableValue(f"a value of {self.name!r} can take 32 MiB, not {len(record):,} bytes")
        flusher = self._running_flusher(runtime) if self._flushes_in_background() else None
        give_up, pause = time.monotonic() + intake.max_wait, _SHORTEST_POLL
        while not (appended := await journal.append(name, record, intake.max_pending)):
            if time.monotonic() > give_up:
                raise Overloaded(
                    f"the write was not taken: {self.name!r} has had max_pending={intake.max_pending} "
                    f"unsaved writes and dead letters for {intake.max_wait:g} s: "
                    "see backlog(), replay() and discard()"
                )
            if flusher:
                flusher.wake()
            await runtime.sleep(pause)
            pause = min(2 * pause, _LONGEST_POLL)
        if flusher and appended.backlog >= self._plan.batch_size:
            flusher.wake()
        if intake.background and not flusher:
            with suppress(BackendUnavailable, FlushTimeout):  # The write is in the journal all the same.
                await self.flush(runtime, intake.max_wait)
        if appended.position is None:
            return await invalidate_now(engine, runtime, [name])
        apply_own(engine, [name], appended.position)
        return True

    async def flush(self, runtime: Runtime, timeout: Duration) -> bool:
        journal, seconds, caller = self._journal(runtime), to_seconds(timeout, "timeout"), object()
        give_up, pause = time.monotonic() + seconds, _SHORTEST_POLL
        status = await journal.status()
        newest, flusher, letters_seen = status.newest, None, 0
        try:
            # Dead letters that the flusher hasn't seen may be writes that it will take up.
            while (status.backlog and status.oldest <= newest) or status.dead not in (0, letters_seen):
                with self._lock:
                    flusher = self._running_flusher(runtime)
                    flusher.hurry(caller)
                if (handover := flusher.handover) and (is_saved := handover.outcome(newest)) is not None:
                    return is_saved and not status.dead
                if time.monotonic() > give_up:
                    why = f". The last error was {flusher.last_error}" if flusher.last_error else ""
                    raise FlushTimeout(
                        f"{self.name!r} still has {status.backlog} unsaved writes after {seconds:g} s{why}"
                    )
                await runtime.sleep(pause)
                pause = min(2 * pause, _LONGEST_POLL)
                letters, letters_seen = status.dead, flusher.letters_seen
                with suppress(BackendUnavailable):
                    status = await journal.status()
                # Dead letters that go back in the queue get new ids.
                newest = status.newest if status.dead < letters else min(newest, status.newest)
        finally:
            if flusher:
                with self._lock:
                    flusher.hurriers.discard(caller)
                    if not (self._flushes_in_background() or self._workers or flusher.hurriers):
                        flusher.stop()
                if process.is_uwsgi_master():
                    await runtime.wait(flusher.ended, self.engine.settings.timeout)
        return not status.dead

    async def work(self, runtime: Runtime) -> None:
        self._workers.add(closed := Signal())
        try:
            while not closed.is_set:
                with self._lock:
                    if not closed.is_set:
                        self._running_flusher(runtime)
                await runtime.wait(closed, _WORKER_CHECKS_EVERY)
        finally:
            self._workers.discard(closed)

    async def close(self, runtime: Runtime, timeout: Duration) -> None:
        give_up = time.monotonic() + to_seconds(timeout, "timeout")
        try:
            if self._intake.background or self._workers:
                await self.flush(runtime, timeout)
        except BackendUnavailable:
            give_up = 0  # The flusher can't finish either.
            raise
        finally:
            with self._lock:
                flusher, self._flusher = self._flusher, None
                for closed in self._workers.copy():
                    closed.set()
            if flusher:
                flusher.stop()
                await runtime.wait(
                    flusher.ended, max(give_up - time.monotonic(), self.engine.settings.timeout)
                )
            for journal in (self._journals.blocking, self._journals.asyncio):
                await runtime.offload(journal.close)

    async def backlog(self, runtime: Runtime) -> Backlog:
        status = await self._journal(runtime).status()
        return Backlog(status.backlog, status.age, status.dead)

    async def dead_letters(self, runtime: Runtime, limit: int) -> list[DeadLetter]:
        letters = []
        for dead in await self._journal(runtime).dead_letters(to_positive(limit, "limit")):
            key = value = None
            with suppress(UncacheableValue):
                key, value, _ = records.decode(self.engine.codec, dead.key, dead.record)
            letters.append(DeadLetter(key, None if value is DELETED else value, value is DELETED, dead.error))
        return letters

    async def remove_dead(self, runtime: Runtime, keys: Iterable[Any] | None, replay: bool) -> int:
        journal, count = self._journal(runtime), 0
        if keys is None:
            names = [dead.key for dead in await journal.dead_letters((await journal.status()).dead)]
        else:
            names = list(map(self.name_of, listed(keys)))
        for start in range(0, len(names), BATCH):
            count += await journal.remove_dead(names[start : start + BATCH], replay)
            await invalidate_now(self.engine, runtime, names[start : start + BATCH])
        return count
