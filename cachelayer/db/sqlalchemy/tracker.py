"""`track` for SQLAlchemy."""

import asyncio
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any

from sqlalchemy import Connection, Engine
from sqlalchemy.exc import UnboundExecutionError
from sqlalchemy.orm import Session

from cachelayer.cache import Cache
from cachelayer.db.dialects import dialect_of
from cachelayer.db.link import Link
from cachelayer.db.sqlalchemy import internals, sessions
from cachelayer.db.sqlalchemy.connections import PooledLink, Reporter
from cachelayer.db.sqlalchemy.rows import follow_rows
from cachelayer.db.tracker import Tracker, Work
from cachelayer.errors import ConfigError
from cachelayer.runtime.load_context import Load
from cachelayer.units import Duration


def track(
    cache: Cache,
    engine: Any,
    ignore: Iterable[Any] = (),
    *,
    replica_lag: Duration | None = None,
    wait: bool = False,
) -> Tracker:
    """Make cached results depend on what their queries read, and have each commit invalidate them.

    Call it once for each engine, in every process that reads or writes. It runs no query.

    Args:
        cache: The cache.
        engine: An `Engine` or an `AsyncEngine`.
        ignore: Tables that results don't depend on: mapped classes, `Table`s, names, or patterns such as
            `"audit_*"`.
        replica_lag: The most by which a read from a replica can be behind. A result isn't stored if its rows
            were written within that time.
        wait: Make each commit wait until every process has dropped its local copies of the old results.

    Returns:
        The tracker, whose `install_triggers` makes it follow single rows and other programs' writes.

    Raises:
        ConfigError: `engine` is not an engine for PostgreSQL, MySQL, MariaDB or SQLite.
    """
    tracker = SQLAlchemyTracker(cache, engine, ignore, replica_lag, wait)
    for other in sessions.followers:
        if isinstance(other, SQLAlchemyTracker) and other.tier is tracker.tier and other.is_of(tracker.bind):
            tracker._check_same(other)
            return other
    tracker._begin()
    return tracker


class SQLAlchemyTracker(Tracker):
    def __init__(
        self, cache: Cache, engine: Any, ignore: Iterable[Any], replica_lag: Duration | None, wait: bool
    ) -> None:
        super().__init__(cache, ignore, replica_lag, wait)
        self.bind, self.tier = getattr(engine, "sync_engine", engine), self._engine.local
        if not isinstance(self.bind, Engine):
            raise ConfigError(f"track takes an Engine or an AsyncEngine, not {type(engine).__name__}")
        self._dialect, url = dialect_of(self.bind.dialect.name), self.bind.url
        is_in_memory = (
            url.database in (None, "", ":memory:", "file::memory:") or url.query.get("mode") == "memory"
        )
        self._is_in_memory = self._dialect.name == "sqlite" and is_in_memory

    def _begin(self) -> None:
        super()._begin()
        sessions.install()
        sessions.followers.append(self)
        connect = None if self._is_in_memory else partial(_with_connection, self.bind)
        self._database = self._open_database(self._dialect, connect)
        Reporter.of(self.bind).databases += (self._database,)

    def close(self) -> None:
        if self in sessions.followers:
            sessions.followers.remove(self)
            reporter = Reporter.of(self.bind)
            reporter.databases = tuple(each for each in reporter.databases if each is not self._database)
        super().close()

    def is_of(self, bind: Any) -> bool:
        return bind.dialect is self.bind.dialect

    def covers(self, session: Session) -> bool:
        """A session without a bind of its own may choose this engine later."""
        return session.bind is None or self.is_of(session.bind)

    def _follow_rows(self, load: Load, value: object) -> None:
        follow_rows(load, value, self._bind_of)

    def _bind_of(self, state: Any) -> Any:
        if state.session is None:  # It is detached, so all that tells its database is its table.
            plans = self._database.plans
            is_here = plans is None or all(
                plans.catalog.knows(table.name.lower()) for table in state.mapper.tables
            )
            return self.bind if is_here else None
        with suppress(UnboundExecutionError):
            bind = state.session.get_bind(state.mapper)
            return bind if self.is_of(bind) else None
        return None

    def _table_name(self, ignored: Any) -> str:
        name = getattr(getattr(ignored, "__table__", ignored), "name", ignored)
        if not isinstance(name, str):
            raise ConfigError(f"ignore takes mapped classes, tables and names, not {type(ignored).__name__}")
        return name

    def _with_each(self, connection: Any, work: Work) -> None:
        if isinstance(connection, Session):
            connection = connection.connection()
        if isinstance(connection, Connection):
            execute = partial(connection.exec_driver_sql, execution_options={"no_parameters": True})
            work(self._database, _link(connection.connection, self.bind), execute)
        elif connection is not None:
            hint = ": use `await connection.run_sync(tracker.install_triggers)`" * hasattr(
                connection, "run_sync"
            )
            raise ConfigError(f"give a Connection, not {type(connection).__name__}{hint}")
        elif not self.bind.dialect.is_async:
            with closing(self.bind.raw_connection()) as pooled:
                work(self._database, _link(pooled, self.bind), None)
        elif self._is_in_memory:
            raise ConfigError(
                "for a database in memory, use `await connection.run_sync(tracker.install_triggers)`"
            )
        else:
            with ThreadPoolExecutor(1) as thread:  # This one may be running a loop already.
                thread.submit(
                    _with_connection, self.bind, lambda link: work(self._database, link, None)
                ).result()


def _link(pooled: Any, engine: Engine) -> Link:
    return PooledLink(pooled.dbapi_connection, pooled.driver_connection, engine.dialect.name)


def _with_connection(engine: Engine, work: Callable[[Link], None]) -> None:
    def connect_and_work() -> None:
        with closing(Link(internals.new_connection(engine))) as link:
            work(link)

    if engine.dialect.is_async:
        asyncio.run(internals.greenlet_spawn(connect_and_work))
    else:
        connect_and_work()
