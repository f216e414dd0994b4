"""The processes of a run: the app's, which track the database, and a program that writes in plain SQL."""

import logging
import os
import random
import signal
import sqlite3
import threading
import time
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from cachelayer import Cache
from tests.chaos.database.history import GROUPS, ROWS, Kind, record
from tests.chaos.history import MAX_STALENESS, Recorder, Scope
from tests.support.processes import processes

_SCOPES = Scope.ROW, Scope.PAGE, Scope.GROUP, Scope.ALL_ROWS
_STALL = MAX_STALENESS / 4


class Address(NamedTuple):
    vendor: str
    url: str
    settings: dict
    """Django's."""

    def connect(self):
        if self.vendor == "sqlite":
            connection = sqlite3.connect(self.settings["NAME"], timeout=60, isolation_level=None)
            connection.execute("PRAGMA synchronous = OFF")
            return connection
        import psycopg

        return psycopg.connect(self.url.replace("+psycopg", ""), autocommit=True)


class Controls:
    """Shared memory without locks, which a killed process could leave held."""

    def __init__(self, apps):
        self.may_write = processes.RawValue("b", False)
        self.must_crash = processes.RawArray("b", apps)
        self.read_all_since = processes.RawArray("d", apps)
        """For each app, when its last full pass over the cached functions began."""


class _RollBack(Exception):
    pass


class App:
    def __init__(self, index, orm, url, database, directory, controls, has_local_tier, rest):
        self._index, self._controls, self._has_local_tier, self._rest = index, controls, has_local_tier, rest
        self._record = partial(record, Recorder(directory), os.getpid())
        cache = Cache(url, timeout=0.25, max_staleness=MAX_STALENESS, local_entries=1000 * has_local_tier)
        self._health, self._orm = cache._engine.shared.health, orm(database, cache)

        @cache.cached("1h")
        def versions(scope, key):
            """By primary key, built on that entry, by a column that isn't unique, or the whole table."""
            if scope == Scope.PAGE:
                return versions(Scope.ROW.value, key)
            began, equal = time.monotonic(), {Scope.ROW: {"id": key}, Scope.GROUP: {"team": key}}
            found = self._orm.versions(**equal.get(scope, {}))
            time.sleep(0.002)  # So that commits fall between the query and the storing of its result.
            self._record(Kind.LOAD, began)
            return found, os.getpid(), began

        self._versions = versions

    def _ask(self, scope, key):
        argument = {Scope.GROUP: key % GROUPS, Scope.ALL_ROWS: 0}.get(scope, key)
        versions, *source = self._versions(scope.value, argument)
        return versions[key], *source

    def _has_trouble(self, action, *args):
        began, errors, was_down = time.monotonic(), self._health.errors, self._health.down
        action(*args)
        if has_trouble := was_down or self._health.down or self._health.errors != errors:
            self._record(Kind.TROUBLE, began)
        return has_trouble

    def _read(self, scope, key):
        began = time.monotonic()
        version, *source = self._ask(scope, key)
        self._record(Kind.READ, began, key, version, scope, *source, self._has_local_tier)

    def keep_reading(self, chance):
        calls = [(scope, key) for scope in _SCOPES for key in range(ROWS)]
        while True:
            began = time.monotonic()
            for call in chance.sample(calls, len(calls)):
                self._has_trouble(self._read, *call)
            self._controls.read_all_since[self._index] = began
            time.sleep(self._rest)

    def _write(self, chance):
        key, version, began = chance.randrange(ROWS), time.monotonic_ns(), time.monotonic()
        note, luck, rows = partial(self._record, began=began, key=key, version=version), chance.random(), []

        def in_autocommit():
            note(Kind.COMMITTING)
            rows.append(self._orm.write(key, version))

        def in_a_transaction():
            with suppress(_RollBack), self._orm.transaction():
                if self._orm.write(key, version):
                    note(Kind.WRITTEN)
                    note(Kind.READ_BACK, version=self._ask(chance.choice(_SCOPES), key)[0])
                    if luck < 0.6:
                        note(Kind.ROLLED_BACK)
                        raise _RollBack
                    note(Kind.COMMITTING)
                    rows.append(1)

        has_trouble = self._has_trouble(in_autocommit if luck < 0.3 else in_a_transaction)
        if any(rows):
            note(Kind.COMMITTED_CUT_OFF if has_trouble else Kind.COMMITTED)
        for scope in _SCOPES:
            self._has_trouble(self._read, scope, key)

    def _read_an_old_snapshot(self, chance):
        """These reads may be old, so they aren't recorded. What they store would show in other reads."""
        with self._orm.snapshot():
            self._orm.versions()
            time.sleep(0.05)
            for key in range(ROWS):
                self._ask(chance.choice(_SCOPES), key)

    def _crash_after_a_commit(self, chance):
        from cachelayer.db.database import Database

        key, version, began = chance.randrange(ROWS), time.monotonic_ns(), time.monotonic()

        def crash(*_, **__):
            self._record(Kind.CRASHED, began, key, version)
            os.kill(os.getpid(), signal.SIGKILL)

        Database.deliver = crash
        self._record(Kind.COMMITTING, began, key, version)
        self._orm.write(key, version)  # If a newer version was first, the next turn tries again.

    def keep_writing(self, chance):
        while True:
            if self._controls.must_crash[self._index]:
                self._crash_after_a_commit(chance)
            elif self._controls.may_write.value and chance.random() < 0.15:
                self._has_trouble(self._read_an_old_snapshot, chance)
            elif self._controls.may_write.value:
                self._write(chance)
            time.sleep(chance.uniform(0, 0.03 + self._rest))

    def keep_noting_stalls(self):
        while True:
            began = time.monotonic()
            time.sleep(_STALL / 4)
            if time.monotonic() - began > _STALL:
                self._record(Kind.STALL, began)


def serve(seed, guard_off, *arguments):
    """Until it is killed. An error of any kind ends it, which the run takes for a failure."""
    logging.disable()
    threading.excepthook = lambda failure: threading.__excepthook__(failure) or os._exit(1)
    if guard_off:
        guard_off()
    app = App(*arguments)
    for work in (app.keep_reading, app.keep_writing):
        threading.Thread(target=work, args=(random.Random(f"{seed} {work.__name__}"),), daemon=True).start()
    app.keep_noting_stalls()


def write_outside(connection, note, chance):
    key, version, began = chance.randrange(ROWS), time.monotonic_ns(), time.monotonic()
    note(Kind.COMMITTING, began, key, version)
    sql = f"UPDATE account SET version = {version} WHERE id = {key} AND version < {version}"
    if connection.execute(sql).rowcount:
        note(Kind.COMMITTED_OUTSIDE, began, key, version)


def keep_writing_outside(seed, database, directory, controls):
    connection, chance = database.connect(), random.Random(seed)
    note = partial(record, Recorder(directory), os.getpid())
    while True:
        if controls.may_write.value:
            write_outside(connection, note, chance)
        time.sleep(chance.uniform(0, 0.1))
