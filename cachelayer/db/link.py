"""A driver's connection, as the code beneath the ORMs uses it."""

from collections.abc import Callable, Coroutine
from contextlib import closing
from typing import Any, TypeVar

from cachelayer.backend import run
from cachelayer.core.engine import Engine
from cachelayer.runtime.runtimes import Runtime

T = TypeVar("T")
Row = tuple[Any, ...]


class Link:
    """Our own statements go straight to the driver, so the app's logs and query counts don't show them."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection

    @property
    def connection(self) -> Any:
        return self._connection

    def query(self, sql: str) -> list[Row]:
        with closing(self.connection.cursor()) as cursor:
            cursor.execute(sql)
            rows = cursor.fetchall() if cursor.description else []
        return [tuple(row.values() if isinstance(row, dict) else row) for row in rows]

    def commit(self) -> None:
        self.connection.commit()

    def rollback(self) -> None:
        self.connection.rollback()

    def close(self) -> None:
        self.connection.close()

    def in_transaction(self) -> bool:
        """Whether a write now waits for a commit, as far as the driver knows."""
        return False

    def is_in_test(self) -> bool:
        """Whether a test holds a transaction around everything, which it will roll back."""
        return False

    def run(self, engine: Engine, flow: Callable[[Runtime], Coroutine[Any, Any, T]]) -> T:
        """Use the cache from inside a call to the driver."""
        return run(flow(engine.blocking))


class ReadCommittedLink(Link):
    """Runs our statements at PostgreSQL's READ COMMITTED, whatever the connection is set to."""

    def __init__(self, link: Link) -> None:
        super().__init__(link.connection)
        self._link, self._has_begun = link, False

    def query(self, sql: str) -> list[Row]:
        if not self._has_begun:
            self._has_begun = True
            begin = "BEGIN" if self.connection.autocommit else "SET TRANSACTION"
            self._link.query(f"{begin} ISOLATION LEVEL READ COMMITTED")
        return self._link.query(sql)

    def commit(self) -> None:
        self._end("COMMIT", self._link.commit)

    def rollback(self) -> None:
        self._end("ROLLBACK", self._link.rollback)

    def _end(self, statement: str, through_driver: Callable[[], None]) -> None:
        had_begun, self._has_begun = self._has_begun, False
        if had_begun and self.connection.autocommit:  # The driver may not know of the transaction.
            self._link.query(statement)
        else:
            through_driver()

    def run(self, engine: Engine, flow: Callable[[Runtime], Coroutine[Any, Any, T]]) -> T:
        return self._link.run(engine, flow)


def text_of(sql: Any, connection: Any) -> str:
    """Drivers also take bytes, and psycopg its composed statements."""
    if hasattr(sql, "as_string"):
        return str(sql.as_string(connection))
    return sql.decode(errors="replace") if isinstance(sql, bytes) else str.__str__(str(sql))
