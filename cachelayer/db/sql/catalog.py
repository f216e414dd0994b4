"""Which tables a name, or a piece of code, leads to.

Names are in lower case here. Tables of one name in different schemas count as one table, and so do a table
and its partitions. Code that we don't parse, such as a view or a trigger, touches every table that it names.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TypeVar

from cachelayer.db.sql import words
from cachelayer.db.sql.schema import Cascade, Kind, Routine, Schema, Table, View
from cachelayer.serialization import table_names

ALL_COLUMNS = None
_Named = TypeVar("_Named", Table, View, Routine)


@dataclass
class Reach:
    """The tables that something may touch."""

    reads: set[str] = field(default_factory=set)
    writes: set[str] = field(default_factory=set)
    cascades: set[str] = field(default_factory=set)
    """Those among `writes` that a foreign key's action changes."""
    reads_anything: bool = False
    writes_anything: bool = False
    seen: set[object] = field(default_factory=set)


class Catalog:
    def __init__(
        self,
        schema: Schema,
        ignored: Collection[str],
        is_reported: Callable[[Table], bool],
        reports_cascades: bool,
    ) -> None:
        self.reports_cascades = reports_cascades
        """Whether a foreign key's action fires triggers."""
        self.schema, self._ignored = schema, ignored
        self._tables = _by_name(schema.tables)
        self._views, self._routines = _by_name(schema.views), _by_name(schema.routines)
        self._cascades: dict[str, list[Cascade]] = defaultdict(list)
        for cascade in schema.cascades:
            self._cascades[cascade.parent.lower()].append(cascade)
        self._odd_names = [
            name for name in (*self._tables, *self._views) if not re.fullmatch(r"[\w$]+", name)
        ]
        self._families = _families(schema.tables)
        self.unreported = sorted(
            name
            for name, tables in self._tables.items()
            if not (self.is_ignored(name) or all(map(is_reported, tables)))
        )
        """The tables whose writes no trigger of ours reports by row."""
        self._unreported_families = set(map(self._family, self.unreported))
        self._keys: dict[str, dict[str, Kind]] = {}
        for table in schema.tables:
            keys = {column.lower(): kind for column, kind in table.keys}
            common = self._keys.setdefault(family := self._family(table.name.lower()), keys)
            self._keys[family] = {column: kind for column, kind in common.items() if keys.get(column) is kind}

    def has_table(self, name: str) -> bool:
        return name in self._tables

    def is_table(self, name: str) -> bool:
        return name in self._tables and name not in self._views

    def knows(self, name: str) -> bool:
        return name in self._tables or name in self._views

    def is_ignored(self, name: str) -> bool:
        return any(name == pattern or fnmatchcase(name, pattern) for pattern in self._ignored)

    def is_reported(self, name: str) -> bool:
        return name in self._tables and self._family(name) not in self._unreported_families

    def has_transactions(self, name: str) -> bool:
        return all(table.has_transactions for table in self._tables.get(name, ()))

    def keys(self, name: str) -> dict[str, Kind]:
        """The columns by whose values a read may depend on some of the rows alone."""
        return self._keys[self._family(name)] if self.is_table(name) and self.is_reported(name) else {}

    def name_of(self, table: str) -> bytes:
        return table_names.any_row(self.schema.database, self._family(table))

    def _family(self, name: str) -> str:
        return self._families.get(name, name)

    def follow_read(self, reach: Reach, name: str) -> None:
        """Add what a read of a table or view runs. The table itself is left to the caller."""
        if _is_new(reach, "read", name):
            for table in self._tables.get(name, ()):
                self.follow_code(reach, table.on_read, can_write=False)
            for view in self._views.get(name, ()):
                self.follow_code(reach, view.query, can_write=False)

    def follow_write(
        self, reach: Reach, name: str, deletes: bool = True, columns: Collection[str] | None = ALL_COLUMNS
    ) -> None:
        """Add a write to a table or view, and all that it sets off. `columns` are those that it updates."""
        if not _is_new(reach, "write", name, deletes, columns is None or frozenset(columns)):
            return
        for view in self._views.get(name, ()):
            self.follow_code(reach, view.query and f"update {view.query}")  # The view may be updatable.
            self.follow_code(reach, view.on_write)
        if name in self._tables or name not in self._views:
            reach.writes.add(name)
        family = self._family(name)
        for member in {name, *(each for each, its in self._families.items() if its == family)}:
            for table in self._tables.get(member, ()):
                self.follow_code(reach, table.on_write)
                if columns and table.on_write != "":  # A trigger may set any column.
                    columns = ALL_COLUMNS
            self.follow_cascades(reach, member, deletes, columns)

    def follow_cascades(
        self, reach: Reach, name: str, deletes: bool = True, columns: Collection[str] | None = ALL_COLUMNS
    ) -> None:
        for _, child, column in self._cascades.get(name, ()):
            if deletes if column is None else columns is None or column.lower() in columns:
                reach.cascades.add(child.lower())
                self.follow_write(reach, child.lower())

    def referenced_columns(self, name: str) -> set[str]:
        return {column.lower() for _, _, column in self._cascades.get(name, ()) if column}

    def follow_code(self, reach: Reach, code: str | None, can_write: bool = True) -> None:
        if code is None or words.is_dynamic(text := code.lower()) or self.names_another_database(text):
            reach.reads_anything = True
            reach.writes_anything |= can_write
            return
        found = words.words_in(text).union(name for name in self._odd_names if name in text)
        writes = can_write and words.may_write(text)
        for name in filter(self.knows, found):
            if name in self._tables:
                reach.reads.add(name)
            self.follow_read(reach, name)
            if writes:
                self.follow_write(reach, name)
        self.follow_calls(reach, text)

    def follow_calls(self, reach: Reach, text: str) -> None:
        for name in words.calls_in(text) if self._routines else ():
            if name in self._routines and _is_new(reach, "call", name):
                for routine in self._routines[name]:
                    self.follow_code(reach, routine.source, routine.can_write)

    def names_another_database(self, text: str) -> bool:
        return any(re.search(rf"\b{re.escape(name)}[\"`]?\s*\.", text) for name in self.schema.neighbours)

    def has_routine(self, name: str) -> bool:
        return name in self._routines


def _is_new(reach: Reach, *step: object) -> bool:
    is_new = step not in reach.seen
    reach.seen.add(step)
    return is_new


def _by_name(things: Iterable[_Named]) -> dict[str, list[_Named]]:
    found = defaultdict(list)
    for thing in things:
        found[thing.name.lower()].append(thing)
    return dict(found)


def _families(tables: Iterable[Table]) -> dict[str, str]:
    """For each table that has a parent or a child, the one that their whole family goes by."""
    above: dict[str, str] = {}

    def top(name: str) -> str:
        while above.setdefault(name, name) != name:
            name = above[name]
        return name

    for child, parent in sorted((table.name, parent) for table in tables for parent in table.parents):
        above[top(child.lower())] = top(parent.lower())
    return {name: top(name) for name in above}
