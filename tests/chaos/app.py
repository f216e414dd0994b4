"""One of the app's processes: two threads and two tasks that read, write and invalidate at random."""

import asyncio
import logging
import os
import random
import sqlite3
import threading
import time
from contextlib import suppress
from contextvars import ContextVar
from functools import cache as once
from inspect import isawaitable
from itertools import count

from cachelayer import BackendUnavailable, Cache, WriteBehind, add_tags
from cachelayer.backend import run
from tests.chaos.history import GROUPS, MAX_STALENESS, ROWS, Event, Kind, Recorder, Scope

_LOAD_SECONDS = 0.001
_SCOPES = [Scope.ROW] * 40 + [Scope.GROUP] * 20 + [Scope.ALL_ROWS, Scope.EVERYTHING]
_call_began = ContextVar("began")


@once
def _connection(path, thread):
    db = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
    db.execute("PRAGMA synchronous = OFF")  # Processes are killed here, not the machine.
    return db


def query(directory, sql, *values):
    return _connection(directory / "database", threading.get_ident()).execute(sql, values).fetchall()


def open_writes(cache, directory, save_many, **options):
    options = {"journal": f"sqlite:///{directory}/journal", "max_delay": "200ms", **options}
    return WriteBehind(cache, "writes", load=str, save_many=save_many, ttl=60, **options)


class App:
    def __init__(self, url, directory, seed, has_local_tier, guard_off, rest):
        logging.disable()
        journal = guard_off and guard_off()
        self._directory, self._seed, self._has_local_tier = directory, seed, has_local_tier
        self._rest = rest
        self._recorder, self._pid, self._numbers = Recorder(directory), os.getpid(), count()
        self.cache = Cache(
            url, timeout=0.25, max_staleness=MAX_STALENESS, local_entries=1000 * has_local_tier
        )
        self._writes = open_writes(self.cache, directory, self._save_many, **journal or {})

    def _save_many(self, values):
        for pair in values.items():
            query(self._directory, "REPLACE INTO saved VALUES (?, ?)", *pair)

    def _record(self, kind, scope, key, version, began, *more):
        self._recorder.write(Event(kind, scope, key, version, self._pid, began, time.monotonic(), *more))

    def _from_the_database(self, key):
        add_tags(*_tags(key))
        began = time.monotonic()
        return query(self._directory, "SELECT version FROM row WHERE key = ?", key)[0][0], self._pid, began

    async def _load(self, scope, key, pause, row):
        began, caller = time.monotonic(), _call_began.get()
        value = (scope == Scope.PAGE and await _result(row(key))) or self._from_the_database(key)
        await _result(pause(_LOAD_SECONDS))
        self._record(Kind.LOAD, scope, key, value[0], began, self._pid, caller)
        return value

    def _functions(self, is_async):
        """Sync and async callers share entries only if they share code, so both go by key."""
        face, pause = (self.cache.aio, asyncio.sleep) if is_async else (self.cache, time.sleep)

        def row(key):
            """Some pages only look, and so also depend on keys that they miss."""
            return read(Scope.ROW, key) if key % 3 else face.get(f"ROW:{key}")

        def read(scope, key):
            def loader():
                flow = self._load(scope, key, pause, row)
                return flow if is_async else run(flow)

            tags = _tags(key) if scope == Scope.ROW else []
            return face.get_or_load(f"{scope.name}:{key}", loader, "1h", tags)

        return face, read

    async def _write(self, face, chance):
        key, scope, wait = chance.randrange(ROWS), chance.choice(_SCOPES), chance.random() < 0.05
        bump = "UPDATE row SET version = version + 1 WHERE key = ? RETURNING version"
        ((version,),), kind, began = query(self._directory, bump, key), Kind.UNDELIVERED, time.monotonic()
        self._record(Kind.BEGUN, scope, key, version, began)
        with suppress(BackendUnavailable):
            if scope == Scope.ROW and key % 2:
                # A placeholder, since versions that are set could overtake each other.
                is_delivered = face.set(f"ROW:{key}", None, "20ms", wait=wait)
            elif scope == Scope.ROW:
                is_delivered = face.delete(f"ROW:{key}", wait=wait)
            elif scope == Scope.EVERYTHING:
                is_delivered = face.clear(wait=wait)
            else:
                is_delivered = face.invalidate_tags(
                    f"group:{key % GROUPS}" if scope == Scope.GROUP else "rows", wait=wait
                )
            if await _result(is_delivered):
                kind = Kind.CONFIRMED if wait else Kind.DELIVERED
        self._record(kind, scope, key, version, began)

    async def _put(self, writes):
        key, began = self._pid << 32 | next(self._numbers), time.monotonic()
        with suppress(BackendUnavailable):
            await _result(writes.put(key, 1))
            self._record(Kind.PUT, 0, key, 1, began)

    async def work(self, number, is_async):
        chance, (face, read), link = (
            random.Random(f"{self._seed} {number}"),
            self._functions(is_async),
            self.cache._engine.shared.health,
        )
        while True:
            _call_began.set(began := time.monotonic())
            errors, was_down, luck = link.errors, link.down, chance.random()
            if luck < 0.01:
                await self._write(face, chance)
            elif luck < 0.012:
                await self._put(self._writes.aio if is_async else self._writes)
            else:
                scope, key = chance.choice([Scope.ROW, Scope.ROW, Scope.PAGE]), chance.randrange(ROWS)
                version, *source = await _result(read(scope, key)) or self._from_the_database(key)
                self._record(Kind.READ, scope, key, version, began, *source, self._has_local_tier)
            if was_down or link.down or link.errors != errors:
                self._record(Kind.TROUBLE, 0, 0, 0, began)
            if luck > 0.9:
                await _result((asyncio.sleep if is_async else time.sleep)(self._rest))


def _tags(key):
    return ["rows", f"group:{key % GROUPS}"]


async def _result(value):
    return await value if isawaitable(value) else value


def serve(*arguments):
    """Until it is killed. An error of any kind ends it, which the run takes for a failure."""
    app = App(*arguments)
    threading.excepthook = lambda failure: threading.__excepthook__(failure) or os._exit(1)
    for number in range(2):
        threading.Thread(target=run, args=(app.work(number, False),), daemon=True).start()

    async def tasks():
        await asyncio.gather(app.work(2, True), app.work(3, True))

    asyncio.run(tasks())
