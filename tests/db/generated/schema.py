"""Five small tables. Each column has few values, so that a random write often touches what a query read."""

from collections.abc import Callable
from typing import NamedTuple
from uuid import UUID

INTEGER, TEXT, UUID_KEY = "integer", "text", "uuid"
VALUES = {
    INTEGER: [0, 1, 2, 3, 4, 5],
    TEXT: ["a", "A", "a ", "é", "ß'☃", "1", "01", ""],
    UUID_KEY: [UUID(digits * 16) for digits in ("00", "1a", "2b", "33", "fe")],
}


class Column(NamedTuple):
    kind: str
    parent: str | None = None
    on_delete: str | None = None
    """None if no constraint guards the reference, so that the parent's row may be absent."""


_NUMBER = Column(INTEGER)
# The first column is the primary key. Names recur, for `USING` and for columns without a table's name.
TABLES = {
    "team": {"id": _NUMBER, "code": Column(TEXT), "score": _NUMBER},
    "badge": {"id": Column(UUID_KEY), "code": Column(TEXT), "score": _NUMBER},
    "label": {"code": Column(TEXT), "team_id": Column(INTEGER, "team", "CASCADE"), "score": _NUMBER},
    "person": {
        "id": _NUMBER,
        "team_id": Column(INTEGER, "team", "SET NULL"),
        "boss_id": Column(INTEGER, "person", "SET NULL"),
        "badge_id": Column(UUID_KEY, "badge", "SET NULL"),
        "score": _NUMBER,
    },
    "task": {
        "id": _NUMBER,
        "person_id": Column(INTEGER, "person", "CASCADE"),
        "team_id": Column(INTEGER, "team"),
        "label_id": Column(TEXT, "label", "SET NULL"),
        "score": _NUMBER,
    },
}
UNIQUE = {"team": ["code"], "badge": ["code"], "task": ["person_id", "team_id"]}
REFERENCES = [
    (table, name, column.parent)
    for table, columns in TABLES.items()
    for name, column in columns.items()
    if column.parent
]
VIEW, VIEW_COLUMNS = "member", {"id": INTEGER, "team_id": INTEGER, "code": TEXT, "score": INTEGER}


class Operation(NamedTuple):
    text: str
    """For the message of a failure."""
    run: Callable[[], object]
    table: str | None = None
    """The table that it writes, or that it looks a row up in."""


def primary_key(table):
    return next(iter(TABLES[table]))


def _type(vendor, table, kind):
    if kind == TEXT:  # A badge's code ignores case, where the database has such a collation built in.
        exact = {"mysql": " COLLATE utf8mb4_bin"}
        loose = {"mysql": " COLLATE utf8mb4_general_ci", "sqlite": " COLLATE NOCASE"}
        return "varchar(20)" + (loose if table == "badge" else exact).get(vendor, "")
    return "char(32)" if (vendor, kind) == ("sqlite", UUID_KEY) else kind


def definitions(vendor):
    for table, columns in TABLES.items():
        parts = [f"{name} {_type(vendor, table, column.kind)}" for name, column in columns.items()]
        parts[0] += " NOT NULL PRIMARY KEY"
        if table in UNIQUE:
            parts.append(f"UNIQUE ({', '.join(UNIQUE[table])})")
        parts += [
            f"FOREIGN KEY ({name}) REFERENCES {parent} ({primary_key(parent)})"
            f" ON DELETE {on_delete} ON UPDATE CASCADE"
            for name, (_, parent, on_delete) in columns.items()
            if on_delete
        ]
        yield f"CREATE TABLE {table} ({', '.join(parts)})"
    yield (
        f"CREATE VIEW {VIEW} AS SELECT t.id, p.team_id, t.code, p.score"
        " FROM person p LEFT JOIN team t ON t.id = p.boss_id"
    )


class Rows:
    """Random rows and changes that the constraints will mostly accept."""

    def __init__(self, chance, sql):
        self._chance, self._sql = chance, sql

    def keys(self, table):
        key = primary_key(table)
        found = sorted(value for (value,) in self._sql(f"SELECT {key} FROM {table}"))
        return [UUID(str(each)) for each in found] if TABLES[table][key].kind == UUID_KEY else found

    def _all_keys(self, table):
        return VALUES[TABLES[table][primary_key(table)].kind]

    def key(self, table):
        return self._chance.choice(self.keys(table) or self._all_keys(table))

    def free_keys(self, table):
        taken = self.keys(table)
        free = [each for each in self._all_keys(table) if each not in taken]
        return self._chance.sample(free, len(free))

    def value(self, table, name):
        column = TABLES[table][name]
        if name == primary_key(table):
            return [*self.free_keys(table), self.key(table)][0]
        if self._chance.random() < 0.12:
            return None
        if column.on_delete:
            return self._chance.choice(self.keys(column.parent) or [None])
        return self._chance.choice(VALUES[column.kind])

    def row(self, table, key):
        first, *others = TABLES[table]
        return {first: key} | {name: self.value(table, name) for name in others}

    def new_rows(self, table):
        keys = self.free_keys(table)[: self._chance.randint(1, 3)] or [self.key(table)]
        return [self.row(table, key) for key in keys]

    def new_or_old_rows(self, table):
        return [self.row(table, key) for key in self._chance.sample(self._all_keys(table), 2)]

    def change(self, table):
        name = self._chance.choice([*TABLES[table], *list(TABLES[table])[1:], "score"])
        return name, self.value(table, name)

    def filter(self, table):
        """Mostly one row, by its key."""
        if self._chance.random() < 0.8:
            return primary_key(table), self.key(table)
        name = self._chance.choice(list(TABLES[table]))
        return name, self._chance.choice(VALUES[TABLES[table][name].kind])
