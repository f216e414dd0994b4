"""SQLite. Its triggers run for each row."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from cachelayer.db.dialects.base import OURS, Dialect, key_columns, outbox_columns, quoted, trigger_prefix
from cachelayer.db.link import Link
from cachelayer.db.sql.schema import Cascade, Kind, Schema, Table, View

_ACTIONS = "CASCADE", "SET NULL", "SET DEFAULT"
_SHADOW_TABLES = "data idx content docsize config segments segdir stat node parent rowid"
"""Where full-text search and R-trees keep their data. A trigger on those can corrupt them."""
_EACH_TABLE = "FROM sqlite_master m, {} WHERE m.type = 'table' AND m.rootpage > 0".format
_OBJECTS = "SELECT type, name, tbl_name, rootpage, sql FROM sqlite_master ORDER BY name"
_COLUMNS = f"SELECT m.name, c.name, upper(c.type), c.pk {_EACH_TABLE('pragma_table_info(m.name) c')}"
_UNIQUE = f"""SELECT m.name, i.name, x.name, x.coll
{_EACH_TABLE("pragma_index_list(m.name) i, pragma_index_xinfo(i.name) x")} AND i."unique" AND x."key"
ORDER BY i.name, x.seqno"""
_FOREIGN = f"""SELECT m.name, f."from", f."table", f."to", f.on_delete, f.on_update
{_EACH_TABLE("pragma_foreign_key_list(m.name) f")}"""
_DROPS_A_COLUMN = re.compile(r"""\s*alter\s+table\s+(?:main\.)?["`\[]?(.+?)["`\]]?\s+drop\b""", re.I)


class SQLite(Dialect):
    name = "sqlite"
    now = "CAST(strftime('%s', 'now') AS integer)"
    new_id = "hex(randomblob(16))"
    has_one_writer = True

    def read_schema(self, link: Link) -> Schema:
        files = {name: file for _, name, file in link.query("PRAGMA database_list")}
        objects = [row for row in link.query(_OBJECTS) if not row[1].startswith("sqlite_")]
        ours, on_write = defaultdict(set), defaultdict[str, str](str)
        for kind, name, owner, _, sql in objects:
            if kind == "trigger" and name.startswith(OURS):
                ours[owner.lower()].add(name)
            elif kind == "trigger":
                on_write[owner.lower()] += re.split(r"(?i)\bbegin\b", sql, maxsplit=1)[-1] + " "
        definitions = {name: sql for kind, name, _, page, sql in objects if kind == "table" and page}
        for name, sql in definitions.items():
            if re.search(r"(?i)on\s+conflict\s+replace", sql):  # Any write to it can delete a row.
                on_write[name.lower()] += f" delete {name}"
        virtual = [name for kind, name, _, page, _ in objects if kind == "table" and not page]
        shadow = {f"{name}_{suffix}" for name in virtual for suffix in _SHADOW_TABLES.split()}
        found, cascades = _tables_and_cascades(link, definitions)
        tables = [
            replace(
                table, triggers=frozenset(ours[table.name.lower()]), on_write=on_write[table.name.lower()]
            )
            for table in found
            if not (table.name.startswith(OURS) or table.name in shadow)
        ]
        # Full-text search can take its content from a table that it names.
        tables += [
            Table(name, takes_triggers=False, on_read=sql)
            for _, name, _, _, sql in objects
            if name in virtual
        ]
        has_outbox = self.outbox in definitions and self.caches in definitions
        return Schema(
            Path(files["main"]).resolve().name if files["main"] else "memory",
            frozenset(tables),
            frozenset(
                View(name, sql, on_write[name.lower()]) for kind, name, *_, sql in objects if kind == "view"
            ),
            cascades=cascades,
            has_outbox=has_outbox,
            can_drain=has_outbox,
        )

    def keeps_snapshot(self, link: Link) -> bool:
        return True

    def triggers(self, table: Table) -> dict[str, list[str]]:
        def keys(row: str) -> str:
            return " || ".join(f"""' {c.lower()}=x' || hex({row}."{c}")""" for c, _ in table.keys) or "''"

        own_name, place = quoted(table.name, "'"), quoted(table.name)
        bodies = {
            "AFTER INSERT": self.report(own_name, "NULL", keys("NEW")),
            "AFTER UPDATE": self.report(own_name, keys("OLD"), keys("NEW")),
            "AFTER DELETE": self.report(own_name, keys("OLD")),
        }
        if table.keys and table.conflicts:  # `OR REPLACE` deletes the rows in its way, and fires no trigger.
            in_the_way = " OR ".join(
                " AND ".join(f"r.{quoted(c)} = NEW.{quoted(c)} COLLATE {quoted(order)}" for c, order in index)
                for index in table.conflicts
            )
            for event in ("BEFORE INSERT", "BEFORE UPDATE"):
                source = f"FROM {place} r WHERE ({in_the_way})"
                if event == "BEFORE UPDATE":
                    source += f" AND {keys('r')} <> {keys('OLD')}"
                bodies[event] = self.report(own_name, keys("r"), source=source)
        prefix = trigger_prefix(table.name, [column for column, _ in table.keys], table.conflicts)
        names = {event: f"{prefix}_{event.lower().replace(' ', '_')}" for event in bodies}
        return {
            names[event]: [f"CREATE TRIGGER {names[event]} {event} ON {place} BEGIN {body}; END"]
            for event, body in bodies.items()
        }

    def create_outbox(self) -> list[str]:
        """Without row ids, so that our inserts don't change the app's `last_insert_rowid()`."""
        outbox, caches = outbox_columns("text", "text")
        return [
            f"CREATE TABLE IF NOT EXISTS {self.outbox} {outbox} WITHOUT ROWID",
            f"CREATE TABLE IF NOT EXISTS {self.caches} {caches} WITHOUT ROWID",
        ]

    @contextmanager
    def without_waiting(self, link: Link) -> Iterator[None]:
        [(patience,)] = link.query("PRAGMA busy_timeout")
        link.query(f"PRAGMA busy_timeout = {min(patience, 50)}")
        try:
            yield
        finally:
            link.query(f"PRAGMA busy_timeout = {patience}")

    def prepare_for(self, definition: str, link: Link) -> None:
        """SQLite won't drop a column that a trigger names."""
        if found := _DROPS_A_COLUMN.match(definition):
            for kind, name, owner, _, sql in link.query(_OBJECTS):
                column = definition[found.end() :].split()[-1].strip('"`[];')
                is_ours = kind == "trigger" and name.startswith(OURS) and owner.lower() == found[1].lower()
                if is_ours and quoted(column).lower() in sql.lower():
                    link.query(f"DROP TRIGGER {name}")


def _tables_and_cascades(link: Link, definitions: dict[str, str]) -> tuple[list[Table], frozenset[Cascade]]:
    is_utf8 = link.query("PRAGMA encoding") == [("UTF-8",)]
    kinds: dict[tuple[str, str], Kind | None] = {}
    indexes = defaultdict[str, dict[str, list[tuple[str, str]]]](lambda: defaultdict(list))
    for table, column, declared, is_primary in link.query(_COLUMNS):
        # No pragma tells a column's collation.
        is_text = re.search("CHAR|CLOB|TEXT", declared) and "collate" not in definitions[table].lower()
        kind = Kind.INTEGER if "INT" in declared else Kind.TEXT if is_text else None
        kinds[table, column] = kind if is_utf8 else None
        if is_primary:
            indexes[table][""].append((column, "BINARY"))
    for table, index, column, collation in link.query(_UNIQUE):
        indexes[table][index].append((column, collation))
    foreign, cascades = defaultdict(list), set()
    for table, column, parent, referenced, on_delete, on_update in link.query(_FOREIGN):
        foreign[table].append((column, kinds.get((table, column)), False))
        if on_delete in _ACTIONS:
            cascades.add(Cascade(parent, table, None))
        if on_update in _ACTIONS:
            primary = next(
                (each.get("", []) for name, each in indexes.items() if name.lower() == parent.lower()), []
            )
            cascades.update(
                Cascade(parent, table, each) for each in [referenced] * bool(referenced) or dict(primary)
            )
    tables = []
    for table in definitions:
        conflicts = tuple(sorted({tuple(index) for index in indexes[table].values()}, key=repr))
        unique = [(c, kinds.get((table, c)), len(index) == 1) for index in conflicts for c, _ in index]
        if any(
            column is None for column, _, _ in unique
        ):  # No trigger can find what conflicts by an expression.
            tables.append(Table(table))
        else:
            tables.append(Table(table, keys=key_columns(unique + foreign[table]), conflicts=conflicts))
    return tables, frozenset(cascades)
