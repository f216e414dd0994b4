"""What a transaction has written, and the names that this invalidates."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from cachelayer.db.sql.catalog import Catalog
from cachelayer.db.sql.effects import Write
from cachelayer.serialization.table_names import ANY_READ, ANY_WRITE, SCHEMA, all_rows


@dataclass(slots=True)
class Changes:
    tables: set[str] = field(default_factory=set)
    """All that may have changed."""
    certain: set[str] = field(default_factory=set)
    """If the outbox has nothing for one of these, its triggers can't be relied on."""
    unreported: set[str] = field(default_factory=set)
    anything: bool = False
    elsewhere: bool = False
    schema: bool = False

    def add(self, write: Write, is_certain: bool) -> None:
        self.tables |= write.tables
        self.unreported |= write.unreported
        self.anything |= write.anything
        self.elsewhere |= write.elsewhere
        if is_certain and write.target:
            self.certain.add(write.target)

    def names(self, catalog: Catalog | None) -> set[bytes]:
        """Going by the statements alone."""
        if self.schema:
            return {ANY_READ, SCHEMA}
        return {ANY_READ} if self.anything or not catalog else whole_tables(catalog, self.tables)

    def names_beyond(self, catalog: Catalog, reported: set[str]) -> set[bytes]:
        """What is left when the outbox has had rows for the `reported` tables."""
        if self.elsewhere or (self.anything and (catalog.unreported or not catalog.reports_cascades)):
            return {ANY_READ}
        without_triggers = {table for table in self.tables if not catalog.is_reported(table)}
        return whole_tables(catalog, without_triggers | self.unreported | (self.certain - reported))


def whole_tables(catalog: Catalog, tables: Iterable[str]) -> set[bytes]:
    names = {catalog.name_of(table) for table in tables if not catalog.is_ignored(table)}
    return {*names, *map(all_rows, names), ANY_WRITE} if names else set()
