"""A database's schema, as far as it decides which rows a statement can touch."""

from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple


class Kind(Enum):
    """The types whose equality is exact: two values are equal only if their text is."""

    INTEGER = "integer"
    TEXT = "text"
    UUID = "uuid"


@dataclass(frozen=True)
class Table:
    name: str
    schema: str = ""
    keys: tuple[tuple[str, Kind], ...] = ()
    """Its primary, unique and foreign key columns that have a `Kind`. The most selective come first."""
    triggers: frozenset[str] = frozenset()
    """The names of those that are ours."""
    takes_triggers: bool = True
    has_transactions: bool = True
    on_read: str | None = ""
    """Code that a read runs, such as a row security policy. Here and below, None is code we can't see."""
    on_write: str | None = ""
    """Code that a write runs: the app's own triggers, rules and defaults."""
    parents: tuple[str, ...] = ()
    """It is a partition of these, or inherits from them."""
    conflicts: tuple[tuple[tuple[str, str], ...], ...] = ()
    """On SQLite, each unique index as pairs of a column and a collation."""


class View(NamedTuple):
    name: str
    query: str | None
    on_write: str | None = ""


class Routine(NamedTuple):
    name: str
    source: str | None
    can_write: bool = True


class Cascade(NamedTuple):
    """A foreign key whose action changes the child's rows."""

    parent: str
    child: str
    column: str | None
    """The parent's column whose update sets it off. None stands for the deletion of the row."""


@dataclass(frozen=True)
class Schema:
    database: str
    tables: frozenset[Table] = frozenset()
    views: frozenset[View] = frozenset()
    routines: frozenset[Routine] = frozenset()
    cascades: frozenset[Cascade] = frozenset()
    neighbours: frozenset[str] = frozenset()
    """The other databases that a statement can name."""
    has_outbox: bool = False
    can_drain: bool = False
    """This role may change the outbox, and this server is no replica."""
    is_replica: bool = False

    def only_adds_to(self, old: "Schema") -> bool:
        """Whether the difference is new tables and views, which no entry can have been wrong about."""
        names = {table.name for table in old.tables}
        return (
            old.tables == {table for table in self.tables if names & {table.name, *table.parents}}
            and old.views <= self.views
            and old.routines == self.routines
            and old.cascades == {cascade for cascade in self.cascades if cascade.child in names}
            and old.can_drain == self.can_drain
        )
