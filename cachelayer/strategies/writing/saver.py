"""The steps of saving a batch: take it from the journal, read it, save it, and settle it."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cachelayer.backend import run
from cachelayer.backend.journal import FLUSHER_LEASE_SECONDS, Journal, JournalEntry, Journals
from cachelayer.core.engine import Engine
from cachelayer.core.invalidation import invalidate_now
from cachelayer.errors import BackendUnavailable, CacheError, UncacheableValue
from cachelayer.logs import OnceAMinute, log
from cachelayer.runtime import process
from cachelayer.runtime.renewer import Renewal
from cachelayer.runtime.runtimes import Runtime, Signal
from cachelayer.strategies.writing import records
from cachelayer.strategies.writing.callbacks import Callback
from cachelayer.strategies.writing.failures import OutageBackoff, describe
from cachelayer.strategies.writing.records import Write
from cachelayer.strategies.writing.table import DELETED

RETRY_AFTER = 0.1

Writes = dict[JournalEntry, Write]
Foreign = dict[JournalEntry, Write | str]
"""Each entry's readable part, or why it has none."""


@dataclass(frozen=True)
class FlushConfig:
    """How the writes of a journal are saved."""

    name: str
    save_many: Callback
    delete_many: Callback | None
    batch_size: int
    max_delay: float
    max_attempts: int


class Replaced(Exception):
    """Another process is the flusher, or has been meanwhile."""


class Refused(Replaced):
    """Another process is the flusher."""


class Saver:
    """Holds the flusher's lease from its first `take` until `end_lease`."""

    def __init__(
        self,
        engine: Engine,
        config: FlushConfig,
        runtime: Runtime,
        journals: Journals,
        stopping: Signal,
        on_foreign: Callable[[JournalEntry, str], None],
    ) -> None:
        self._engine, self._config, self._runtime = engine, config, runtime
        self._journals, self.journal = journals, journals.asyncio if runtime.loop() else journals.blocking
        self._stopping, self._on_foreign = stopping, on_foreign
        self._name, self._owner = os.urandom(8).hex().encode(), process.Owner()
        self._renewal: Renewal | None = None
        self._logging = OnceAMinute()
        self.backoff = OutageBackoff(config.batch_size)
        self.last_error = ""

    def read(self, entries: Sequence[JournalEntry]) -> tuple[Writes, Foreign]:
        """Return the writes that are whole, and the foreign ones, which another release made."""
        whole: Writes = {}
        foreign: Foreign = {}
        for entry in entries:
            if not entry.record:
                continue
            try:
                write = records.decode(self._engine.codec, entry.key, entry.record)
                (foreign if write.why_partial else whole)[entry] = write
                why = write.why_partial
            except UncacheableValue as error:
                foreign[entry] = why = str(error)
            if why:
                self._on_foreign(entry, why)
        return whole, foreign

    async def invalidate(self, keys: Sequence[bytes]) -> None:
        await invalidate_now(self._engine, self._runtime, keys)

    async def take(self, first: int, count: int) -> list[JournalEntry]:
        """Become or stay the one flusher, and read entries from an id on."""
        entries: list[JournalEntry] | None = []
        try:
            entries = await self._runtime.see_through(self.journal.take(self._name, first, count))
        finally:  # Even after a failure or a cancellation, there may be a lease to end.
            if entries is not None and self._owner.is_this_process():
                self._renewal = self._renewal or _keep_lease(self._journals.blocking, self._name)
        if entries is None:
            raise Refused
        return entries

    async def save(self, batch: Writes) -> Exception | None:
        """Write a batch to the database. Return the error, if there was one."""
        try:
            await self._write_out({write.key: write.value for write in batch.values()})
        except Exception as error:
            self.note_error(error)
            return error
        if batch:
            self.backoff.note_save()
            # A writer may have died between its append and its invalidation.
            if not self._journals.invalidate:
                await self.invalidate([entry.key for entry in batch])
        return None

    async def _write_out(self, writes: dict[Any, Any]) -> None:
        """Each batch is like a request: it gets no broken connection, and keeps none from a pool."""
        config, runtime = self._config, self._runtime
        await runtime.clean_up()
        try:
            if values := {key: value for key, value in writes.items() if value is not DELETED}:
                await config.save_many(runtime, values)
            if deleted := [key for key, value in writes.items() if value is DELETED]:
                if config.delete_many is None:
                    raise LookupError("this process's WriteBehind was given no delete_many=")
                await config.delete_many(runtime, deleted)
        finally:
            if self._owner.is_this_process():
                await runtime.clean_up()

    async def settle(
        self, batch: Sequence[JournalEntry], saved: bool, done: Sequence[int], error: str | None = None
    ) -> None:
        """End a `take`. It keeps trying, as only the journal knows whether this flusher was replaced."""
        while True:
            try:
                if await self.journal.settle(self._name, batch, saved, done, error):
                    return
                await self.invalidate([entry.key for entry in batch])
                raise Replaced
            except BackendUnavailable as failure:
                if self._stopping.is_set:
                    raise
                self.note_error(failure)
                await self._runtime.wait(self._stopping, RETRY_AFTER)

    async def end_lease(self) -> None:
        renewal, self._renewal = self._renewal, None
        if renewal:
            renewal.stop()
            await renewal.wait_until_ended(self._runtime)

    def abandon_lease(self) -> None:
        """Have the lease ended, without waiting for that."""
        if self._renewal:
            self._renewal.stop()

    def note_error(self, error: Exception) -> None:
        self.last_error = describe(error)
        if self._logging.allows():
            log.warning(
                "%s: its writes can't be saved now, and stay in the journal",
                self._config.name,
                exc_info=error,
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
