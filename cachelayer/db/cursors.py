"""A stand-in for an SQLite cursor."""

from collections import deque
from collections.abc import Iterator
from typing import Any


class FetchedCursor:
    """SQLite commits a statement with `RETURNING` only once its last row is fetched. This fetches all."""

    def __init__(self, cursor: Any) -> None:
        self.wrapped, self.description = cursor, cursor.description
        self._rows = deque(cursor.fetchall())

    def fetchone(self) -> Any:
        return self._rows.popleft() if self._rows else None

    def fetchmany(self, size: int | None = None) -> list[Any]:
        return [self._rows.popleft() for _ in range(min(size or self.wrapped.arraysize, len(self._rows)))]

    def fetchall(self) -> list[Any]:
        return self.fetchmany(len(self._rows))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchone, None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.wrapped, name)
