"""The analysis of each statement, done once for a schema."""

from functools import lru_cache
from typing import NamedTuple

from cachelayer.db.sql import words
from cachelayer.db.sql.catalog import Catalog
from cachelayer.db.sql.effects import Write
from cachelayer.db.sql.parameters import Place, shape_of, shape_of_write
from cachelayer.db.sql.reads import Read, analyse_read
from cachelayer.db.sql.writes import analyse_calls, analyse_write

_REMEMBERED = 2048


class ReadPlan(NamedTuple):
    read: Read
    places: list[list[Place]]


class Plans:
    """A statement is remembered by its text and by its shape. A very long one is remembered by its shape."""

    def __init__(self, catalog: Catalog, dialect: str) -> None:
        self.catalog, self._dialect = catalog, dialect
        self.has_routines = bool(catalog.schema.routines)
        remember = lru_cache(_REMEMBERED)
        self._read_by_text, self._read_by_shape = remember(self._read), remember(self._analyse_read)
        self._write_by_text, self._write_by_shape = remember(self._write), remember(self._analyse_write)
        self._calls_by_text = remember(self._calls)

    def read(self, sql: str, style: str | None) -> ReadPlan:
        return (self._read_by_text if _is_short(sql) else self._read)(sql, style)

    def write(self, sql: str, style: str | None) -> Write:
        return (self._write_by_text if _is_short(sql) else self._write)(sql, style)

    def write_by_query(self, sql: str) -> Write | None:
        return (self._calls_by_text if _is_short(sql) else self._calls)(sql)

    def _read(self, sql: str, style: str | None) -> ReadPlan:
        text, places = shape_of(sql, style)
        return ReadPlan((self._read_by_shape if _is_short(text) else self._analyse_read)(text), places)

    def _write(self, sql: str, style: str | None) -> Write:
        text = shape_of_write(sql, style)
        return (self._write_by_shape if _is_short(text) else self._analyse_write)(text)

    def _analyse_read(self, shape: str) -> Read:
        return analyse_read(self.catalog, shape, self._dialect)

    def _analyse_write(self, shape: str) -> Write:
        return analyse_write(self.catalog, shape, self._dialect)

    def _calls(self, sql: str) -> Write | None:
        return analyse_calls(self.catalog, sql)


def _is_short(text: str) -> bool:
    return len(text) <= words.LONGEST_REMEMBERED
