"""One connection, as one cache sees it. An adapter reports each statement, commit and rollback here."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from cachelayer.backend import BARRIER
from cachelayer.core.engine import Engine
from cachelayer.core.invalidation import invalidate_now
from cachelayer.db.changes import Changes
from cachelayer.db.dialects import Dialect
from cachelayer.db.dirty_reads import DirtyReads
from cachelayer.db.link import Link
from cachelayer.db.sql.effects import UNKNOWN_WRITE, Write
from cachelayer.db.sql.words import Verb, also_reads, verb_of
from cachelayer.errors import BackendUnavailable
from cachelayer.logs import log
from cachelayer.runtime.load_context import Load, Snapshot, current_load, running
from cachelayer.runtime.transactions import Transaction
from cachelayer.serialization.table_names import ANY_READ, ANY_WRITE

if TYPE_CHECKING:  # It needs sqlglot, and following transactions alone doesn't.
    from cachelayer.db.database import Database

_DEFINITION = Write(anything=True)
_NOTHING = Write()
_COMMITS_ON_MYSQL = re.compile(r"\s*(begin|start|lock|unlock|truncate|call|set\s+autocommit)\b", re.I)


class DatabaseTransaction(Transaction):
    __slots__ = ("began_in", "changes", "keeps_snapshot", "snapshot", "undone", "was_committed")

    def __init__(self, tier: object) -> None:
        super().__init__(tier)
        self.changes: Changes | None = None
        self.snapshot: Snapshot | None = None
        """From before its first statement."""
        self.began_in: Load | None = None
        self.keeps_snapshot: bool | None = None
        self.undone = 0
        """How often it has gone back to a savepoint."""
        self.was_committed = False

    def check_for_commit(self) -> Callable[[object], Awaitable[bool]]:
        undone = self.undone

        async def check(_: object) -> bool:
            return self.was_committed and self.undone == undone

        return check


class Watch:
    """Without a `database` it follows only transactions, and the app invalidates by hand."""

    def __init__(self, engine: Engine, dialect: Dialect | None, database: "Database | None") -> None:
        self.engine, self._tier, self._dialect, self.database = engine, engine.local, dialect, database
        self.transaction: DatabaseTransaction | None = None
        self.dirty_reads = DirtyReads(dialect) if dialect and dialect.can_read_uncommitted else None
        self._has_begun = False
        """The app has sent a BEGIN of its own, which the driver may not know of."""
        self._is_elsewhere = False
        """It has switched to another database, whose schema we don't know."""
        self._has_test_written = False

    def begin(self) -> DatabaseTransaction:
        if self.transaction is None:
            self.transaction = DatabaseTransaction(self._tier)
        return self.transaction

    def assume_anything(self) -> None:
        """For a transaction that was open before anybody watched."""
        self._note_write(UNKNOWN_WRITE, False)

    def before(self, link: Link, sql: str, parameters: Any, style: str | None) -> Write | None:
        """Unless the statement only reads, return what `after` has to be given."""
        database, transaction = self.database, self.transaction
        if database and not database.is_started:
            database.start(link)
        verb = verb_of(sql)
        if transaction is None:
            if self._has_begun or link.in_transaction():
                transaction = self.begin()
        elif transaction.changes:
            self.check_for_end(link)
            transaction = self.transaction
        if transaction:
            transaction.join()
            if transaction.snapshot is None and (self._has_begun or link.in_transaction()):
                transaction.snapshot, transaction.began_in = self._tier.snapshot(), current_load()
        if running and (load := current_load()) and load.tier is self._tier:
            if verb is Verb.READ:
                self._note_rows(link, load, sql, parameters, style)
                self._note_isolation(link, load)
            elif also_reads(sql, verb):
                load.inherited.update((ANY_READ, ANY_WRITE) if database else ())
                self._note_isolation(link, load)
        if verb is Verb.READ:
            plans = database and (database.plans or database.current_plans(link))
            return plans.write_by_query(sql) if plans and plans.has_routines else None
        if verb is Verb.WRITE:
            return self._plan_write(link, sql, style)
        if verb is Verb.DEFINE:
            if database:
                database.dialect.prepare_for(sql, link)
            return _DEFINITION
        return _NOTHING

    def after(self, link: Link, sql: str, write: Write, rows: int | None) -> None:
        """`rows` is the driver's row count, or None if the statement failed."""
        if write is _NOTHING:
            return self._after_control(link, sql) if rows is not None else None
        if rows == 0 and write.target:
            return
        transaction = self._note_write(write, rows is not None)
        assert transaction.changes
        transaction.changes.schema |= write is _DEFINITION
        if not (self._has_begun or link.in_transaction()):
            self.end(link, committed=True)
        elif self._may_have_committed(sql, write):
            self._send_so_far(link)
        if transaction.is_open and running and (load := current_load()):
            load.checks.setdefault(transaction, transaction.check_for_commit())

    def check_for_end(self, link: Link) -> None:
        """A transaction can end without a call that we see, as one inside a test's does."""
        if self.transaction and self.transaction.changes and not (self._has_begun or link.in_transaction()):
            self.end(link, committed=True)

    def end(self, link: Link, committed: bool, is_in_doubt: bool = False) -> None:
        """Call after a commit or a rollback. After a commit that failed, either may have happened."""
        transaction, self.transaction, self._has_begun = self.transaction, None, False
        if self.dirty_reads:
            self.dirty_reads.after_transaction()
        if transaction is None:
            return
        transaction.was_committed, changes, database = committed, transaction.changes, self.database
        try:
            if changes and database:
                self._has_test_written = link.is_in_test()
                if committed or is_in_doubt or changes.schema:
                    database.deliver(link, changes, may_drain=committed and not self._has_test_written)
                if committed and database.waits and transaction.outdated:
                    transaction.resend([BARRIER], wait=True)  # It follows our rows, whoever delivered them.
        finally:
            transaction.end()
            if transaction.invalidated:
                self._resend(link, transaction)

    def roll_back_test(self, link: Link) -> None:
        """Inside a test's transaction, results were stored as if each write had been committed."""
        if self.database and self._has_test_written:
            self.database.invalidate(link, {ANY_READ})
            self._has_test_written = link.is_in_test()

    def __del__(self) -> None:
        if self.transaction:
            self.transaction.end()

    def _note_rows(self, link: Link, load: Load, sql: str, parameters: Any, style: str | None) -> None:
        if database := self.database:
            plans = None if self._is_elsewhere else database.current_plans(link)
            plan = plans and plans.read(sql, style)
            if plan and plan.read.unknown and (newer := database.current_plans(link, plan.read.unknown)):
                plan = newer.read(sql, style)
            if plan:
                plan.read.add_to(load.inherited, plan.places, parameters)
            else:
                load.inherited.update((ANY_READ, ANY_WRITE))

    def _note_isolation(self, link: Link, load: Load) -> None:
        """The connection may see rows that are uncommitted, or older than the load."""
        if self.dirty_reads and self.dirty_reads.are_possible(link):
            load.checks[_fail] = _fail
        snapshot, began_in = self._tier.snapshot() if self._tier.replica_lag else None, None
        if transaction := self.transaction:
            if transaction.changes:
                load.checks.setdefault(transaction, transaction.check_for_commit())
            if transaction.snapshot and (snapshot or not _is_within(transaction.began_in, load)):
                if transaction.keeps_snapshot is None:
                    transaction.keeps_snapshot = self._keeps_snapshot(link)
                if transaction.keeps_snapshot:
                    snapshot, began_in = transaction.snapshot, None if snapshot else transaction.began_in
        outer: Load | None = load
        while snapshot and outer and not _is_within(began_in, outer):
            if outer.tier is self._tier:
                outer.snapshot = min(snapshot, outer.snapshot or snapshot)
            outer = outer.parent

    def _keeps_snapshot(self, link: Link) -> bool:
        with suppress(Exception):  # The statement that follows will meet the same failure.
            return self._dialect is None or self._dialect.keeps_snapshot(link)
        return True

    def _plan_write(self, link: Link, sql: str, style: str | None) -> Write:
        database, load = self.database, current_load() if running else None
        if database is None or self._is_elsewhere:
            return UNKNOWN_WRITE
        # A migration alternates definitions and writes. Reading the schema for each would slow it down.
        plans = None if database.plans and database.is_stale and not load else database.current_plans(link)
        write = plans.write(sql, style) if plans else UNKNOWN_WRITE
        if write.unknown and (newer := database.current_plans(link, write.unknown)):
            return newer.write(sql, style)
        return write

    def _note_write(self, write: Write, is_certain: bool) -> DatabaseTransaction:
        transaction = self.begin()
        transaction.changes = transaction.changes or Changes()
        transaction.changes.add(write, is_certain)
        if self.database:
            transaction.outdated |= self.database.names_of(transaction.changes)
        transaction.watch()
        return transaction

    def _after_control(self, link: Link, sql: str) -> None:
        verb, transaction = verb_of(sql), self.transaction
        if verb is Verb.UNDO:
            if transaction:
                transaction.undone += 1
                if transaction.changes:
                    transaction.changes.certain.clear()
            if link.is_in_test() and not link.in_transaction():
                self.end(link, committed=False)
                self.roll_back_test(link)
        elif verb in (Verb.COMMIT, Verb.ROLLBACK):
            is_chained = bool(re.search(r"(?i)\band\s+chain\b", sql))
            self.end(link, verb is Verb.COMMIT and not is_chained, is_in_doubt=is_chained)
            self._has_begun = is_chained
        elif self._may_have_committed(sql, _NOTHING):
            self._send_so_far(link)
        if verb is Verb.BEGIN:
            self._has_begun = not (self._dialect and self._dialect.name == "sqlite")  # Its driver knows.
        if verb in (Verb.BEGIN, Verb.OTHER) and re.search(r"(?i)\b(repeatable\s+read|serializable)\b", sql):
            self.begin().keeps_snapshot = True
        if self.dirty_reads and verb is Verb.OTHER:
            self.dirty_reads.after_statement(sql, self._has_begun or link.in_transaction())
        self._is_elsewhere |= bool(re.match(r"(?i)\s*use\s", sql))
        self.check_for_end(link)

    def _may_have_committed(self, sql: str, write: Write) -> bool:
        if (
            self._dialect
            and self._dialect.name == "mysql"
            and (write is _DEFINITION or _COMMITS_ON_MYSQL.match(sql))
        ):
            return True
        return not write.has_transactions or (";" in sql and "commit" in sql.lower() and not write.target)

    def _send_so_far(self, link: Link) -> None:
        """The changes stay noted, in case they weren't committed after all."""
        if self.database and self.transaction and self.transaction.changes:
            self.database.deliver(link, self.transaction.changes, may_drain=False)

    def _resend(self, link: Link, transaction: Transaction) -> None:
        engine, names = self.engine, list(transaction.invalidated)
        try:
            link.run(engine, lambda runtime: invalidate_now(engine, runtime, names, transaction.wait))
        except BackendUnavailable as error:
            log.warning("after a transaction: %s", error)


async def _fail(_: object) -> bool:
    return False


def _is_within(inner: Load | None, outer: Load) -> bool:
    while inner and inner is not outer:
        inner = inner.parent
    return inner is not None
