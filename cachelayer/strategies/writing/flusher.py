"""Saving a journal's entries. One flusher at a time does, among all processes, which keeps each key in order.

A batch that fails is halved until the row at fault stands alone. That row is set aside, still in the
journal, and tried again on a schedule of its own while the rest go on. handover.py tells what becomes of the
writes of another release.
"""

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from math import inf
from typing import Any, NamedTuple

from cachelayer.backend import run
from cachelayer.backend.journal import FLUSHER_LEASE_SECONDS, Journal, JournalEntry, Journals, Status
from cachelayer.core.engine import Engine
from cachelayer.core.invalidation import invalidate_now
from cachelayer.errors import BackendUnavailable, CacheError, UncacheableValue
from cachelayer.logs import OnceAMinute, log
from cachelayer.runtime import process
from cachelayer.runtime.renewer import Renewal
from cachelayer.runtime.runtimes import Runtime, Signal
from cachelayer.strategies.writing import records
from cachelayer.strategies.writing.failures import describe, is_about_data, is_outage
from cachelayer.strategies.writing.handover import Foreign, Handover, Writes
from cachelayer.strategies.writing.rows import DELETED, Callback

_LONGEST_POLL, _POLL_WHEN_HURRIED, _RETRY_AFTER = 0.5, 0.02, 0.1
_FIRST_BACKOFF, _LONGEST_BACKOFF = 0.05, 10.0
_MAX_ASIDE = 10_000
_LETTERS_PER_LOOK = 1000
_LOOK_WHEN_CHANGED, _LOOK_ANYWAY = 1.0, 60.0


@dataclass(frozen=True)
class Plan:
    name: str
    save_many: Callback
    delete_many: Callback | None
    batch_size: int
    max_delay: float
    max_attempts: int


@dataclass
class _Aside:
    ids: list[int]
    version: int
    saves_before: int
    retry_at: float
    error: type[Exception] | None = None
    failures: int = 0
    attempts: int = 0
    """Failures that were the row's own, as far as can be told."""


class _Trouble(NamedTuple):
    """The last batch that failed, before any halving."""

    last_id: int
    saves_before: int


class _Replaced(Exception):
    """Another process is the flusher, or has been meanwhile."""


class _Refused(_Replaced):
    """Another process is the flusher."""


class Flusher:
    def __init__(self, engine: Engine, plan: Plan, runtime: Runtime, journals: Journals) -> None:
        self._engine, self._plan, self._runtime = engine, plan, runtime
        self._journals, self._journal = journals, journals.asyncio if runtime.loop() else journals.blocking
        self._name, self._owner = os.urandom(8).hex().encode(), process.Owner()
        self.stopping, self.ended, self._wake = Signal(), Signal(), Signal()
        self.hurriers: set[object] = set()
        self.last_error = ""
        self._logging = OnceAMinute()
        self._renewal: Renewal | None = None
        self._aside: dict[bytes, _Aside] = {}
        self._next_id, self._size = 0, plan.batch_size
        self._saves = self._failures = 0
        self._trouble = _Trouble(-1, 0)
        self._resume_at = 0.0
        self.handover: Handover | None = None
        self._foreign_logging = OnceAMinute()
        self._next_batch_at = 0.0
        """During a handover, when the journal's size and age say nothing of what there is to save."""
        self.letters_seen = 0
        """How many dead letters there were when it last found none to take up."""
        self._looked_at, self._last_taken_up = -inf, -1

    def wake(self) -> None:
        self._wake.set()

    def stop(self) -> None:
        self.stopping.set()
        self.wake()

    def hurry(self, caller: object) -> None:
        """Don't let batches fill or age, until the caller has left `hurriers`."""
        if caller not in self.hurriers:
            self.hurriers.add(caller)
            self.wake()

    def end(self) -> None:
        self.stopping.set()
        if self._renewal:
            self._renewal.stop()
        self.ended.set()

    async def run(self) -> None:
        while not self.stopping.is_set:
            self._wake = wake = Signal()
            try:
                await self._pause(await self._step(), wake)
                continue
            except _Replaced as why:
                # During a handover the role changes often, and a bad row must still run out of attempts.
                await (self._end_lease() if self.handover and type(why) is _Refused else self._resign())
            except Exception as error:
                self._note(error)
            await self._pause(_RETRY_AFTER, self.stopping)
        await self._resign()

    async def _pause(self, seconds: float, signal: Signal) -> None:
        if seconds and not self.stopping.is_set:
            await self._runtime.wait(signal, min(seconds, _POLL_WHEN_HURRIED) if self.hurriers else seconds)

    async def _step(self) -> float:
        """Save a batch and retry a row, if they are due. Return how long there is nothing to do."""
        plan, status, now = self._plan, await self._journal.status(), time.monotonic()
        if not status.backlog or (self.handover and self.handover.is_over):
            self.handover = None
        if self.handover and now < self.handover.aside_until:
            await self._end_lease()
            return self.handover.aside_until - now
        if await self._take_up_letters(status, now):
            return 0
        if not (self._aside or self.handover):
            self._next_id = 0
        has_fresh = status.backlog and status.newest >= self._next_id and len(self._aside) < _MAX_ASIDE
        wait = max(self._until_due(status, now), self._resume_at - now) if has_fresh else inf
        if wait <= 0:
            if self._resume_at:
                await self._probe(status.newest)
            await self._save_fresh()
        if self.handover:
            if (until_round := self.handover.next_round - now) <= 0:
                self._next_id = await self.handover.review(status, self._next_id, self._aside)
            wait = min(wait, until_round)
        if self._aside:
            key, row = min(self._aside.items(), key=lambda item: item[1].retry_at)
            if row.retry_at <= now:
                await self._retry(key, row)
            wait = min(wait, row.retry_at - now)
        elif wait > 0 and now >= self._resume_at:
            await self._resign()
        return max(0, min(wait, plan.max_delay, _LONGEST_POLL))

    def _until_due(self, status: Status, now: float) -> float:
        if self.hurriers:
            return 0
        if self.handover:
            return self._next_batch_at - now
        is_late = status.oldest <= max(self._trouble.last_id, self._last_taken_up)
        return 0 if is_late or status.backlog >= self._plan.batch_size else self._plan.max_delay - status.age

    async def _save_fresh(self) -> None:
        entries = await self.take(self._next_id, self._size)
        writes, foreign = self.read([entry for entry in entries if entry.key not in self._aside])
        batch, error = list(writes), await self.save(writes)
        kept = {entry.key for entry in (*foreign, *(batch if error else ()))}
        done = [entry.id for entry in entries if entry.key not in kept and entry.key not in self._aside]
        if len(entries) < self._size and not error:
            self._next_batch_at = time.monotonic() + min(self._plan.max_delay, _LONGEST_POLL)
        if entries:
            await self.settle(batch, error is None, done)
        if error is None:
            self._size = min(2 * self._size, self._plan.batch_size)
        else:
            self._failed(error, batch)
            if len(batch) > 1:
                self._size = len(entries) // 2
                return
            retry_at = time.monotonic() + _FIRST_BACKOFF
            self._aside[batch[0].key] = _Aside([], batch[0].version, self._trouble.saves_before, retry_at)
        for entry in entries:
            self._next_id = entry.id + 1
            if row := self._aside.get(entry.key):
                row.ids.append(entry.id)
                if entry.version > row.version:
                    row.version, row.retry_at = entry.version, 0

    def _failed(self, error: Exception, batch: Sequence[JournalEntry]) -> None:
        """Once halving can't explain the failures, the database seems to be in trouble, and gets time."""
        if batch[-1].id > self._trouble.last_id:
            self._trouble = _Trouble(batch[-1].id, self._saves)
        self._failures += not is_about_data(error)
        if (beyond := self._failures - self._plan.batch_size.bit_length() - 1) > 0:
            self._resume_at = time.monotonic() + _backoff(beyond)

    async def _probe(self, newest: int) -> None:
        """Try the far end of the queue, as a run of bad rows at its head looks like an outage."""
        entries = await self.take(newest, 1)
        if entries and entries[0].key not in self._aside:
            writes, foreign = self.read(entries)
            is_saved = not (foreign or await self.save(writes))
            await self.settle(list(writes), is_saved, [entries[0].id] * is_saved)

    async def _retry(self, key: bytes, row: _Aside) -> None:
        entries = await self.take(row.ids[0], 1)
        if not (entries and entries[0].id == row.ids[0]):
            raise _Replaced
        writes, foreign = self.read(entries)
        if foreign:  # Another release has overwritten it.
            del self._aside[key]
            return await self.settle((), False, ())
        batch = list(writes)
        if error := await self.save(writes):
            row.failures += 1
            if row.error is not type(error):  # It may have been put right, and met other trouble.
                row.error, row.attempts = type(error), 0
            # While nothing can be saved it is an outage, and an outage makes no dead letters.
            row.attempts += is_about_data(error) or self._saves > row.saves_before
            if is_outage(error):  # An outage may have begun since those were saved.
                row.saves_before = self._saves
            if row.attempts < self._plan.max_attempts:
                row.retry_at = time.monotonic() + _backoff(row.failures)
                return await self.settle(batch, False, ())
        await self.settle(batch, error is None, row.ids, describe(error) if error else None)
        del self._aside[key]
        if error:
            log.error("%s: a write is now a dead letter, after %s", self._plan.name, type(error).__name__)
            await self.invalidate([key])

    async def _take_up_letters(self, status: Status, now: float) -> bool:
        """Queue the dead letters that another release couldn't read, if this one can. True if it did."""
        if not status.dead:
            self.letters_seen = 0
            return False
        soon = _RETRY_AFTER if self.hurriers else _LOOK_WHEN_CHANGED
        if now < self._looked_at + (_LOOK_ANYWAY if status.dead == self.letters_seen else soon):
            return False
        self._looked_at, letters = now, await self._journal.dead_letters(_LETTERS_PER_LOOK)
        keys = [letter.key for letter in letters if records.was_only_unreadable(self._engine.codec, letter)]
        if not keys:
            self.letters_seen = status.dead
            return False
        self.letters_seen = -1
        if await self.take(status.newest + 1, 1):  # The role first, or the other release might get them.
            await self.settle((), False, ())
        await self._journal.remove_dead(keys, True)
        self._looked_at, self._last_taken_up = -inf, (await self._journal.status()).newest
        await self.invalidate(keys)
        return True

    def read(self, entries: Sequence[JournalEntry]) -> tuple[Writes, Foreign]:
        """Return the writes that are whole, and those that begin or prolong a handover."""
        whole: Writes = {}
        foreign: Foreign = {}
        for entry in entries:
            if not entry.record:
                continue
            try:
                write = records.decode(self._engine.codec, entry.key, entry.record)
                (foreign if write.doubt else whole)[entry] = write
                why = write.doubt
            except UncacheableValue as error:
                foreign[entry] = why = str(error)
            if why:
                self._leave(entry, why)
        return whole, foreign

    def _leave(self, entry: JournalEntry, why: str) -> None:
        plan = self._plan
        self.handover = self.handover or Handover(self, plan.name, plan.batch_size, plan.max_delay)
        self.handover.note(entry)
        if self._foreign_logging.allows():
            log.warning("%s: some writes are left to a process that can read them: %s", plan.name, why)

    async def invalidate(self, keys: Sequence[bytes]) -> None:
        await invalidate_now(self._engine, self._runtime, keys)

    async def take(self, first: int, count: int) -> list[JournalEntry]:
        entries: list[JournalEntry] | None = []
        try:
            entries = await self._runtime.see_through(self._journal.take(self._name, first, count))
        finally:  # Even after a failure or a cancellation, there may be a lease to end.
            if entries is not None and self._owner.is_this_process():
                self._renewal = self._renewal or _keep_lease(self._journals.blocking, self._name)
        if entries is None:
            raise _Refused
        return entries

    async def save(self, batch: Writes) -> Exception | None:
        try:
            await self._write_out({write.key: write.value for write in batch.values()})
        except Exception as error:
            self._note(error)
            return error
        if batch:
            self._saves += 1
            self._failures, self._resume_at = 0, 0
            # A writer may have died between its append and its invalidation.
            if not self._journals.invalidate:
                await self.invalidate([entry.key for entry in batch])
        return None

    async def _write_out(self, writes: dict[Any, Any]) -> None:
        """Each batch is like a request: it gets no broken connection, and keeps none from a pool."""
        plan, runtime = self._plan, self._runtime
        await runtime.clean_up()
        try:
            if values := {key: value for key, value in writes.items() if value is not DELETED}:
                await plan.save_many(runtime, values)
            if deleted := [key for key, value in writes.items() if value is DELETED]:
                if plan.delete_many is None:
                    raise LookupError("this process's WriteBehind was given no delete_many=")
                await plan.delete_many(runtime, deleted)
        finally:
            if self._owner.is_this_process():
                await runtime.clean_up()

    async def settle(
        self, batch: Sequence[JournalEntry], saved: bool, done: Sequence[int], error: str | None = None
    ) -> None:
        """Insists, because only the journal can tell whether this flusher was replaced while it saved."""
        while True:
            try:
                if await self._journal.settle(self._name, batch, saved, done, error):
                    return
                await self.invalidate([entry.key for entry in batch])
                raise _Replaced
            except BackendUnavailable as failure:
                if self.stopping.is_set:
                    raise
                self._note(failure)
                await self._pause(_RETRY_AFTER, self.stopping)

    async def _resign(self) -> None:
        self._aside.clear()
        await self._end_lease()

    async def _end_lease(self) -> None:
        renewal, self._renewal = self._renewal, None
        if renewal:
            renewal.stop()
            await renewal.wait_until_ended(self._runtime)

    def _note(self, error: Exception) -> None:
        self.last_error = describe(error)
        if self._logging.allows():
            log.warning(
                "%s: its writes can't be saved now, and stay in the journal", self._plan.name, exc_info=error
            )


def _keep_lease(journal: Journal, flusher: bytes) -> Renewal:
    """Renew the flusher's lease, however long a save takes."""
    pause = FLUSHER_LEASE_SECONDS / 6

    def renew() -> float:
        with suppress(CacheError):
            run(journal.renew(flusher, FLUSHER_LEASE_SECONDS))
        return pause

    def release() -> bool:
        with suppress(CacheError):  # Then the lease runs out soon enough.
            run(journal.renew(flusher, 0))
        return True

    renewal = Renewal(renew, release)
    renewal.start(pause)
    return renewal


def _backoff(failures: int) -> float:
    return min(_FIRST_BACKOFF * (1 << min(failures, 20)), _LONGEST_BACKOFF)
