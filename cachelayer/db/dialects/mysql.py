"""MySQL 8 and MariaDB. Their triggers run for each row, but not for a foreign key's action or `TRUNCATE`."""

from collections import defaultdict

from cachelayer.db.dialects.base import OURS, Dialect, key_columns, outbox_columns, quoted, trigger_prefix
from cachelayer.db.link import Link
from cachelayer.db.sql.schema import Cascade, Kind, Routine, Schema, Table, View

_INTEGERS = "tinyint", "smallint", "mediumint", "int", "bigint"
_ACTIONS = "CASCADE", "SET NULL", "SET DEFAULT"
_HERE = "information_schema.{} WHERE {}_schema = DATABASE()".format

_NEIGHBOURS = "SELECT schema_name FROM information_schema.schemata WHERE schema_name <> DATABASE()"
_TABLES = f"""SELECT table_name, engine
FROM {_HERE("tables", "table")} AND table_type NOT IN ('VIEW', 'TEMPORARY')"""
_VIEWS = f"SELECT table_name, view_definition FROM {_HERE('views', 'table')}"
_COLUMNS = f"SELECT table_name, column_name, data_type, collation_name FROM {_HERE('columns', 'table')}"
_TRIGGERS = f"""SELECT event_object_table, trigger_name, action_statement
FROM {_HERE("triggers", "event_object")} ORDER BY trigger_name"""
_ROUTINES = f"SELECT routine_name, routine_definition FROM {_HERE('routines', 'routine')}"
_KEYS = f"""SELECT table_name, constraint_name, column_name, referenced_table_name, referenced_column_name
FROM {_HERE("key_column_usage", "table")}"""
_ACTIONS_OF_KEYS = f"""SELECT table_name, constraint_name, delete_rule, update_rule
FROM {_HERE("referential_constraints", "constraint")}"""

# 1054 is "unknown column": a migration may drop or rename one.
_TRIGGER = """CREATE TRIGGER {name} AFTER {event} ON {table} FOR EACH ROW
BEGIN
  DECLARE EXIT HANDLER FOR 1054 {report_table};
  {report_row};
END"""


class MySQL(Dialect):
    name = "mysql"
    now = "UNIX_TIMESTAMP()"
    new_id = "UUID()"
    fires_for_cascades = False
    can_read_uncommitted = True
    by_primary_key = "FORCE INDEX (PRIMARY)"
    insert_if_new = "INSERT IGNORE INTO {}"

    def read_schema(self, link: Link) -> Schema:
        [(database, is_replica)] = link.query("SELECT DATABASE(), @@read_only")
        keys, cascades = _keys_and_cascades(link)
        ours, on_write = defaultdict(set), defaultdict[str, str](str)
        for table, trigger, body in link.query(_TRIGGERS):
            if trigger.startswith(OURS):
                ours[table].add(trigger)
            else:
                on_write[table] += f"{body or 'execute'} "
        engines = dict[str, str](link.query(_TABLES))
        has_outbox = self.outbox in engines and self.caches in engines
        tables = [
            Table(
                name,
                keys=key_columns(keys[name]),
                triggers=frozenset(ours[name]),
                takes_triggers=engine == "InnoDB",
                has_transactions=engine == "InnoDB",
                on_write=on_write[name],
            )
            for name, engine in engines.items()
            if not name.startswith(OURS)
        ]
        return Schema(
            database or "",
            frozenset(tables),
            frozenset(View(name, query or None) for name, query in link.query(_VIEWS)),
            frozenset(Routine(name, source or None) for name, source in link.query(_ROUTINES)),
            cascades,
            frozenset(name.lower() for (name,) in link.query(_NEIGHBOURS)),
            has_outbox=has_outbox,
            can_drain=has_outbox and not is_replica,
            is_replica=bool(is_replica),
        )

    def keeps_snapshot(self, link: Link) -> bool:
        return _isolation_level(link) != "READ-COMMITTED"

    def reads_uncommitted(self, link: Link) -> bool:
        return _isolation_level(link) == "READ-UNCOMMITTED"

    def triggers(self, table: Table) -> dict[str, list[str]]:
        def keys(row: str) -> str:
            texts = {c: f"{row}.`{c}`{' + 0' * (kind is Kind.INTEGER)}" for c, kind in table.keys}  # ZEROFILL
            each = [
                f"CONCAT('{c.lower()}=x', HEX(CONVERT({text} USING utf8mb4)))" for c, text in texts.items()
            ]
            return f"CONCAT_WS(' ', {', '.join(each) or 'NULL'})"

        prefix = trigger_prefix(table.name, [(column, kind.value) for column, kind in table.keys])
        own_name = f"_utf8mb4 X'{table.name.encode().hex()}'"
        events = {
            "insert": ("NULL", keys("NEW")),
            "update": (keys("OLD"), keys("NEW")),
            "delete": (keys("OLD"), "NULL"),
        }
        return {
            f"{prefix}_{event}": [
                _TRIGGER.format(
                    name=f"{prefix}_{event}",
                    event=event.upper(),
                    table=quoted(table.name, "`"),
                    report_table=self.report(own_name),
                    report_row=self.report(own_name, old, new),
                )
            ]
            for event, (old, new) in events.items()
        }

    def create_outbox(self) -> list[str]:
        outbox, caches = outbox_columns("varchar(40)", "mediumtext")
        options = "ENGINE = InnoDB CHARACTER SET utf8mb4 COLLATE utf8mb4_bin"
        return [
            f"CREATE TABLE IF NOT EXISTS {self.outbox} {outbox} {options}",
            f"CREATE TABLE IF NOT EXISTS {self.caches} {caches} {options}",
        ]

    def delete_from_outbox(self, cache: str, ids: str) -> str:
        return (
            f"DELETE o FROM {self.outbox} o {self.by_primary_key} WHERE cache = '{cache}' AND id IN ({ids})"
        )


def _isolation_level(link: Link) -> str:
    """The variable has one name in MySQL and another in MariaDB."""
    found = link.query("SHOW VARIABLES WHERE variable_name IN ('transaction_isolation', 'tx_isolation')")
    return str(found[0][1])


def _keys_and_cascades(
    link: Link,
) -> tuple[dict[str, list[tuple[str, Kind | None, bool]]], frozenset[Cascade]]:
    kinds = {(table, column): _kind(*rest) for table, column, *rest in link.query(_COLUMNS)}
    actions = {(table, key): rules for table, key, *rules in link.query(_ACTIONS_OF_KEYS)}
    constraints = defaultdict(list)
    for table, key, column, parent, referenced in link.query(_KEYS):
        constraints[table, key, parent].append((column, referenced))
    keys, cascades = defaultdict(list), set()
    for (table, key, parent), columns in constraints.items():
        for column, referenced in columns:
            keys[table].append((column, kinds.get((table, column)), not parent and len(columns) == 1))
            if parent:
                on_delete, on_update = actions.get((table, key), ("CASCADE", "CASCADE"))
                if on_delete in _ACTIONS:
                    cascades.add(Cascade(parent, table, None))
                if on_update in _ACTIONS:
                    cascades.add(Cascade(parent, table, referenced))
    return keys, frozenset(cascades)


def _kind(data_type: str, collation: str | None) -> Kind | None:
    if data_type in ("char", "varchar") and collation == "utf8mb4_bin":
        return Kind.TEXT
    return Kind.INTEGER if data_type in _INTEGERS else Kind.UUID if data_type == "uuid" else None
