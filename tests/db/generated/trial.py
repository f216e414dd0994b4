"""One seeded run: queries are cached, and after each write all are compared with the database's answer."""

import random
import sqlite3
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import psycopg
import pymysql

from cachelayer_conformance.races import eventually
from tests.db.generated.raw_reads import Grammar
from tests.db.generated.raw_writes import insert, raw_write
from tests.db.generated.schema import TABLES, Operation, Rows, definitions
from tests.db.libraries import Counted

_DRIVER_ERRORS = sqlite3.Error, psycopg.Error, pymysql.Error
_ENOUGH_ROWS = 4


class WrongAnswer(AssertionError):
    pass


class _RollBack(Exception):
    pass


class Trial(ExitStack):
    def __init__(self, app, has_triggers, seed):
        super().__init__()
        self._app, self._has_triggers, self._seed = app, has_triggers, seed
        self._chance, self._vendor = random.Random(seed), app.database.vendor
        self._rows, self._recent = Rows(self._chance, app.sql), deque(maxlen=12)
        self._queries, self._answers, self._current = [], {}, range(0)
        self._answer = Counted(app.cache, lambda number: sorted(map(repr, self._queries[number].run())))
        self.counts = Counter()
        app.database.execute(*definitions(self._vendor))
        app.track(has_triggers)
        self._outsider = self.enter_context(closing(app.database.connect()))
        self._other_thread = self.enter_context(ThreadPoolExecutor(1))
        self.callback(self._elsewhere, app.end_thread)

    def _elsewhere(self, function, *args):
        return self._other_thread.submit(function, *args).result()

    def run(self, rounds, queries, steps):
        """Each round has new queries."""
        for _ in range(rounds):
            self._refill()
            first = len(self._queries)
            while len(self._queries) < first + queries:
                self._add_query()
            self._current = range(first, first + queries)
            self._compare()
            for _ in range(steps):
                self._step()
        return self.counts

    def _refill(self):
        for table in TABLES:
            for key in self._rows.free_keys(table)[: max(_ENOUGH_ROWS - len(self._rows.keys(table)), 0)]:
                with suppress(*self._app.refusals):
                    self._raw(*insert(self._vendor, table, [self._rows.row(table, key)])).run()

    # Reads

    def _raw(self, sql, values, table=None):
        return Operation(f"{sql} {values}", lambda: self._app.sql(sql, *values), table)

    def _add_query(self):
        luck, grammar = self._chance.random(), Grammar(self._chance, self._vendor)
        if luck < 0.75:
            query = self._raw(*(grammar.query() if luck < 0.5 else grammar.joined_lookup()))
        else:
            query = (self._app.read if luck < 0.87 else self._app.joined_lookup)(self._chance)
        self.counts["queries"] += 1
        try:
            rows = query.run()
        except self._app.refusals:
            self.counts["refused queries"] += 1
            return
        # Many conditions can never hold, and such a query tests nothing. A lookup may well find nothing.
        if rows or self._chance.random() < (0.7 if query.table else 0.15):
            self._queries.append(query)

    def _compare(self, written=None, share=1):
        for number in self._current if share == 1 else self._some(share):
            query, loads = self._queries[number], self._answer.loads
            cached = self._answer(number)
            is_hit, expected = loads == self._answer.loads, self._answer.uncached(number)
            if cached != expected:
                recent = "\n  ".join(self._recent)
                raise WrongAnswer(
                    f"seed {self._seed!r}: {query.text}\ncached:   {cached}\ndatabase: {expected}\n"
                    f"after:\n  {recent}"
                )
            self.counts.update(reads=1, hits=is_hit, changes=self._answers.get(number, cached) != cached)
            self._answers[number] = cached
            if written and query.table == written:
                self.counts.update({"lookups in a written table": 1, "hits in a written table": is_hit})

    def _some(self, share):
        return self._chance.sample(self._current, round(share * len(self._current)))

    # Writes

    def _new_write(self):
        table = self._chance.choice(list(TABLES))
        if self._chance.random() < 0.5:
            return self._app.write(self._chance, self._rows, table)
        return self._raw(*raw_write(self._chance, self._vendor, self._rows, table), table)

    def _write(self):
        write = self._new_write()
        self._recent.append(write.text)
        self.counts["writes"] += 1
        try:
            write.run()
        except self._app.refusals:
            self._recent.append("(refused)")
            self.counts["refused writes"] += 1
            raise
        return write.table

    def _step(self):
        luck, written = self._chance.random(), None
        with suppress(*self._app.refusals):
            if luck < 0.12:
                self._transaction()
            elif luck < 0.16:
                self._read_an_old_snapshot()
            elif luck < 0.24 and self._has_triggers:
                self._write_from_outside()
            else:
                written = self._write()
        self._compare(written)

    def _transaction(self, depth=0):
        """A write that is refused rolls back the innermost block."""
        self._recent.append("SAVEPOINT" if depth else "BEGIN")
        ending = "ROLLBACK"
        with suppress(_RollBack, *self._app.refusals), self._app.transaction():
            if self._vendor == "sqlite" and not depth:
                # After a read, SQLite wouldn't wait for the lock if the poller happened to hold it.
                self._app.sql("DELETE FROM task WHERE 0")
            for _ in range(self._chance.randint(1, 3)):
                if depth < 2 and self._chance.random() < 0.3:
                    self._transaction(depth + 1)
                else:
                    self._write()
                self._compare_in_transaction()
            if self._chance.random() < 0.4:
                raise _RollBack
            ending = "COMMIT"
        self._recent.append(f"{ending} {'of the savepoint' * bool(depth)}")
        self.counts[ending] += 1

    def _compare_in_transaction(self):
        try:
            self._compare(share=0.4)
            self._elsewhere(self._compare, None, 0.2)
        except self._app.refusals as error:
            raise AssertionError("a read failed inside a transaction") from error

    def _read_an_old_snapshot(self):
        """These reads may be old or new. What matters is that they leave nothing old behind."""
        self._recent.append("(a reader holds a snapshot during the next write)")
        with self._app.transaction(repeatable=True):
            self._app.sql("SELECT count(*) FROM team")
            self._elsewhere(self._write)
            for number in self._current:
                self._answer(number)

    def _write_from_outside(self):
        sql, values = raw_write(self._chance, self._vendor, self._rows, self._chance.choice(list(TABLES)))
        self._recent.append(f"from outside: {sql} {values}")
        with closing(self._outsider.cursor()) as cursor:
            with suppress(*_DRIVER_ERRORS):
                cursor.execute(sql.replace("%s", "?") if self._vendor == "sqlite" else sql, values)
                self.counts["outside writes"] += 1

            def is_drained():
                cursor.execute(f"SELECT count(*) FROM {self._app.database.outbox}")
                return cursor.fetchall()[0][0] == 0

            eventually(is_drained)
