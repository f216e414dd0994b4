"""Reports what an engine's connections do to the caches that follow them.

SQLAlchemy's `commit` event comes before the commit, and any listener slows down every statement. So the
methods through which the engine's dialect calls the driver are wrapped instead.
"""

from collections.abc import Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from sqlalchemy import event

from cachelayer.core.engine import Engine
from cachelayer.db.cursors import FetchedCursor
from cachelayer.db.link import Link
from cachelayer.db.sqlalchemy import internals
from cachelayer.db.watch import Watch
from cachelayer.runtime.runtimes import Runtime

if TYPE_CHECKING:
    from cachelayer.db.database import Database

T = TypeVar("T")

_LINK = "cachelayer.link"


class PooledLink(Link):
    def __init__(self, connection: Any, driver: Any, vendor: str) -> None:
        """For an async driver, `connection` is SQLAlchemy's blocking adapter around it."""
        super().__init__(connection)
        self._driver, self._is_sqlite = driver, vendor == "sqlite"
        self._get_autocommit = getattr(driver, "get_autocommit", None)
        self.databases: tuple[Database, ...] = ()
        self.watches: list[Watch] = []
        self.lowering: object = None

    def in_transaction(self) -> bool:
        if self._is_sqlite:
            return bool(self._driver.in_transaction)
        return not (self._get_autocommit() if self._get_autocommit else self.connection.autocommit)

    def run(self, engine: Engine, flow: Callable[[Runtime], Coroutine[Any, Any, T]]) -> T:
        return internals.run_flow(engine, flow)


class Reporter:
    """One for each dialect. The engines that `execution_options` makes share it."""

    def __init__(self, engine: Any) -> None:
        self._dialect = dialect = engine.dialect
        self.databases: tuple[Database, ...] = ()
        self._lowering: object = None
        """A new object each time that a connection is set to READ UNCOMMITTED."""
        self._wrap("set_isolation_level", self._set_isolation_level)
        self._wrap("do_execute", self._execute)
        self._wrap("do_executemany", self._execute_many)
        self._wrap("do_execute_no_params", self._execute_without_parameters)
        self._wrap("do_begin", self._begin)
        for name, commits in (("do_commit", True), ("do_rollback", False)):
            self._wrap(name, self._end, commits)
            self._wrap(f"{name}_twophase", self._end_two_phases, commits)
        event.listen(engine, "invalidate", _forget)
        dialect._cachelayer = self

    @classmethod
    def of(cls, engine: Any) -> "Reporter":
        return cls.find(engine) or cls(engine)

    @staticmethod
    def find(bind: Any) -> "Reporter | None":
        return getattr(bind.dialect, "_cachelayer", None)

    def _wrap(self, name: str, wrapper: Callable[..., None], *given: object) -> None:
        setattr(self._dialect, name, partial(wrapper, getattr(self._dialect, name), *given))

    def link(self, connection: Any) -> PooledLink | None:
        if not (internals.is_from_pool(connection) and connection.dbapi_connection):
            return None
        link: PooledLink | None = connection.info.get(_LINK)
        if link is None:
            link = PooledLink(connection.dbapi_connection, connection.driver_connection, self._dialect.name)
            connection.info[_LINK] = link
        if link.databases is not self.databases:
            old, link.databases = {watch.database: watch for watch in link.watches}, self.databases
            link.watches = [
                old.get(each) or Watch(each.engine, each.dialect, each) for each in link.databases
            ]
        if link.lowering is not self._lowering:
            link.lowering = self._lowering
            for watch in link.watches:
                if watch.dirty_reads:
                    watch.dirty_reads.doubt()
        return link

    def _set_isolation_level(self, set_level: Any, dbapi_connection: Any, level: str) -> None:
        """It gets the driver's connection, from which there is no way to its link."""
        set_level(dbapi_connection, level)
        if "UNCOMMITTED" in level.upper():
            self._lowering = object()

    def _execute(self, execute: Any, cursor: Any, sql: str, parameters: Any, context: Any = None) -> None:
        self._report(context, cursor, sql, parameters, self._dialect.paramstyle, execute, parameters, context)

    def _execute_many(
        self, execute: Any, cursor: Any, sql: str, parameters: Any, context: Any = None
    ) -> None:
        self._report(context, cursor, sql, None, self._dialect.paramstyle, execute, parameters, context)

    def _execute_without_parameters(self, execute: Any, cursor: Any, sql: str, context: Any = None) -> None:
        self._report(context, cursor, sql, None, None, execute, context)

    def _report(
        self,
        context: Any,
        cursor: Any,
        sql: str,
        parameters: Any,
        style: str | None,
        execute: Any,
        *rest: Any,
    ) -> None:
        link, writes = self.link(internals.pooled_connection(context)) if context else None, []
        if link is None:
            execute(cursor, sql, *rest)
            return
        for watch in link.watches:
            if (write := watch.before(link, sql, parameters, style)) is not None:
                writes.append((watch, write))
        rows = None
        try:
            execute(cursor, sql, *rest)
            if writes:
                rows = self._finish(link, cursor, context)
        finally:
            for watch, write in writes:
                watch.after(link, sql, write, rows)

    def _finish(self, link: Link, cursor: Any, context: Any) -> int:
        """Let SQLite end a statement that returns rows, and return the row count."""
        if self._dialect.name != "sqlite" or not cursor.description:
            return int(cursor.rowcount)
        if not (link.in_transaction() or self._dialect.is_async):  # The async adapter has fetched them.
            context.cursor = fetched = FetchedCursor(cursor)
            context.fetchall_for_returning = lambda _: fetched.fetchall()
        return -1

    def _begin(self, begin: Any, connection: Any) -> None:
        begin(connection)
        for watch in link.watches if (link := self.link(connection)) else ():
            watch.begin()

    def _end(self, end: Any, commits: bool, connection: Any) -> None:
        _report_end(self.link(connection), commits, lambda: end(connection))

    def _end_two_phases(self, end: Any, commits: bool, connection: Any, *args: Any, **kwargs: Any) -> None:
        _report_end(self.link(connection.connection), commits, lambda: end(connection, *args, **kwargs))


def _report_end(link: PooledLink | None, commits: bool, end: Callable[[], None]) -> None:
    has_ended = False
    try:
        end()
        has_ended = True
    finally:
        for watch in link.watches if link else ():
            watch.end(link, commits and has_ended, is_in_doubt=commits and not has_ended)  # type: ignore[arg-type]


def _forget(_: object, record: Any, __: object) -> None:
    """The connection is lost, and the server rolls its transaction back."""
    link = record.info.get(_LINK) if record else None
    _report_end(link, False, lambda: None)
