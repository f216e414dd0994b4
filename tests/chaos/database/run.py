"""One seeded run, in rounds. The seed fixes the faults and the choices, but not how they interleave.

1. Everybody reads and writes, and one fault strikes.
2. The writers stop, so that no later write can cover up a lost invalidation.
3. One last write comes from outside, or from a process that crashes. Only a poller can deliver it.
4. Once the outbox is empty and `max_staleness` has passed, every app calls every cached function.
"""

import os
import random
import signal
import time
from collections import Counter
from contextlib import ExitStack, closing
from functools import partial
from itertools import count

import sqlalchemy

from cachelayer import Cache
from cachelayer.db.sqlalchemy import track
from cachelayer_conformance.races import eventually
from tests.chaos.database.app import Address, Controls, keep_writing_outside, serve, write_outside
from tests.chaos.database.checker import breaches
from tests.chaos.database.history import GROUPS, ROWS, Kind, record
from tests.chaos.database.orms import ThroughDjango, ThroughSQLAlchemy
from tests.chaos.faults import OnRedis
from tests.chaos.history import MAX_STALENESS, Recorder, read_events
from tests.chaos.run import Result
from tests.support.processes import processes

CRASH = "crash_after_a_commit"
FAULTS = *OnRedis.faults, CRASH
_NOT_OUTAGES = None, "kill_app", "pause_app", "evict", CRASH
_APPS, _PATIENCE = 3, 60


def _create_tables(database, url):
    database.execute(
        "CREATE TABLE team (id integer PRIMARY KEY)",
        "CREATE TABLE account (id integer PRIMARY KEY, team integer REFERENCES team, version bigint)",
        *(f"INSERT INTO team VALUES ({key})" for key in range(GROUPS)),
        *(f"INSERT INTO account VALUES ({key}, {key % GROUPS}, 0)" for key in range(ROWS)),
    )
    engine = sqlalchemy.create_engine(database.url(), poolclass=sqlalchemy.NullPool)
    with Cache(url, timeout=_PATIENCE) as cache, track(cache, engine) as tracker:
        tracker.install_triggers()


class Run(ExitStack):
    """A reader sleeps for `rest` after each pass over the cached functions."""

    def __init__(self, database, directory, seed, rest, guard_off=None):
        super().__init__()
        self._database, self._directory, self._seed = database, directory, seed
        self._rest, self._guard_off = rest, guard_off
        self._address = Address(database.vendor, database.url(), database.django_settings())
        self._chance, self._controls, self._launches = random.Random(seed), Controls(_APPS), count()
        self._record = partial(record, Recorder(directory), os.getpid())
        self._outages, self._struck = [], Counter()

    def start(self):
        self._world = world = self.enter_context(OnRedis())
        _create_tables(self._database, world.url)
        self._connection = self.enter_context(closing(self._address.connect()))
        self._outsider = self._spawn(
            keep_writing_outside, self._seed, self._address, self._directory, self._controls
        )
        world.apps, world.restart_app = [*map(self._launch, range(_APPS))], self._restart
        self._wait_for_every_read(0)

    def _spawn(self, target, *arguments):
        (process := processes.Process(target=target, args=arguments, daemon=True)).start()
        self.callback(process.join)
        self.callback(process.kill)
        return process

    def _launch(self, index):
        """Both ORMs run side by side. One app has no local tier, so it must see every commit at once."""
        number = next(self._launches)
        orm = (ThroughDjango, ThroughSQLAlchemy)[number % 2]
        place = self._world.url, self._address, self._directory, self._controls
        return self._spawn(
            serve, f"{self._seed} {number}", self._guard_off, index, orm, *place, index != 1, self._rest
        )

    def _restart(self, index):
        self._world.apps[index].kill()
        self._world.apps[index].join()
        self._world.apps[index] = self._launch(index)

    def _wait_for(self, condition):
        def holds():
            assert [each.exitcode for each in (*self._world.apps, self._outsider)] == [None] * (_APPS + 1)
            return condition()

        eventually(holds, _PATIENCE)

    def _wait_for_every_read(self, since):
        self._wait_for(lambda: min(self._controls.read_all_since) > since)

    def _is_drained(self):
        began = time.monotonic()
        [(rows,)] = self._connection.execute(f"SELECT count(*) FROM {self._database.outbox}").fetchall()
        if not rows:
            self._record(Kind.DRAINED, began)
        return not rows

    def _crash_after_a_commit(self):
        app = self._world.apps[index := self._chance.randrange(_APPS)]
        self._controls.must_crash[index] = True
        app.join(_PATIENCE)
        assert app.exitcode == -signal.SIGKILL
        self._controls.must_crash[index] = False
        self._restart(index)

    def round(self, fault, seconds):
        """The writers work for `seconds`, besides the time that the fault takes."""
        self._controls.may_write.value = True
        time.sleep(seconds / 2)
        began = time.monotonic()
        if fault not in (None, CRASH):
            getattr(self._world, fault)(self._chance)
        if fault not in _NOT_OUTAGES:
            self._outages.append((began, time.monotonic()))
        time.sleep(seconds / 2)
        self._controls.may_write.value = False
        self._wait_for_every_read(time.monotonic())  # So that the last write finds entries to invalidate.
        if fault == CRASH:
            self._crash_after_a_commit()
        else:
            write_outside(self._connection, self._record, self._chance)
        self._wait_for(self._is_drained)
        self._wait_for_every_read(time.monotonic() + MAX_STALENESS)
        self._struck[fault] += 1

    def result(self, is_timed):
        """Call it between rounds. The files are read one by one, so later events could lack their causes."""
        now = time.monotonic()
        events = [each for each in read_events(self._directory) if each.ended < now]
        kinds = Counter(Kind(each.kind).name for each in events)
        return Result(breaches(events, self._outages, is_timed), kinds, self._struck)
