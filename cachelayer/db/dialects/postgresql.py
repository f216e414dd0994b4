"""PostgreSQL 13 and later. Its triggers run once for a statement, and all that we add is in one schema."""

from collections import defaultdict

from cachelayer.db.dialects.base import OURS, Dialect, key_columns, outbox_columns, quoted, trigger_prefix
from cachelayer.db.link import Link
from cachelayer.db.sql.schema import Cascade, Kind, Routine, Schema, Table, View

MAX_ROWS = 200
"""A statement that changes more reports the whole table."""

_HOME = "cachelayer1"
_KINDS = {
    **dict.fromkeys(["int2", "int4", "int8"], Kind.INTEGER),
    **dict.fromkeys(["text", "varchar"], Kind.TEXT),
    "uuid": Kind.UUID,
}
_APPS_SCHEMA = f"nspname !~ '^pg_' AND nspname NOT IN ('information_schema', '{_HOME}')"

_ABOUT = f"""
SELECT current_database()::text, pg_is_in_recovery(), count(c.oid) = 2,
  bool_and(has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'SELECT')
    AND has_table_privilege(c.oid, 'INSERT') AND has_table_privilege(c.oid, 'UPDATE')
    AND has_table_privilege(c.oid, 'DELETE'))
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = '{_HOME}' AND relkind = 'r'"""

# A foreign partition can't pass its rows to a trigger, and would make writes to its parent fail.
_RELATIONS = f"""
WITH RECURSIVE with_foreign AS (
  SELECT oid FROM pg_class WHERE relkind = 'f'
  UNION SELECT inhparent FROM pg_inherits JOIN with_foreign f ON f.oid = inhrelid)
SELECT c.oid, nspname::text, relname::text, relkind::text, c.oid IN (SELECT oid FROM with_foreign),
  ARRAY(SELECT tgname::text FROM pg_trigger
    WHERE tgrelid = c.oid AND starts_with(tgname, '{OURS}') AND tgenabled IN ('O', 'A')),
  ARRAY(SELECT p.relname::text FROM pg_inherits JOIN pg_class p ON p.oid = inhparent WHERE inhrelid = c.oid)
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND {_APPS_SCHEMA} AND NOT EXISTS (
  SELECT FROM pg_depend WHERE classid = 'pg_class'::regclass AND objid = c.oid AND deptype = 'e')"""

_KEYS = """
SELECT rel, attname::text, typname::text, is_unique
FROM (
  SELECT indrelid AS rel, unnest(indkey::int2[]) AS num, indnatts = 1 AS is_unique
    FROM pg_index WHERE indisunique AND indrelid >= 16384
  UNION ALL SELECT conrelid, unnest(conkey), false FROM pg_constraint WHERE contype = 'f') k
JOIN pg_attribute ON attrelid = rel AND attnum = num JOIN pg_type t ON t.oid = atttypid
LEFT JOIN pg_collation l ON l.oid = attcollation WHERE collisdeterministic IS NOT false"""

_CASCADES = """
SELECT p.relname::text, c.relname::text, x.name
FROM pg_constraint JOIN pg_class p ON p.oid = confrelid JOIN pg_class c ON c.oid = conrelid, LATERAL (
  SELECT NULL::text AS name WHERE confdeltype IN ('c', 'n', 'd')
  UNION ALL SELECT attname::text FROM pg_attribute
    WHERE attrelid = confrelid AND attnum = ANY(confkey) AND confupdtype IN ('c', 'n', 'd')) x
WHERE contype = 'f'"""

# Printing a view would lock its tables. The names that it depends on serve as well as its text.
_MENTIONS = """(
  SELECT string_agg(DISTINCT coalesce(r.relname::text, f.proname || '()'), ' ') FROM pg_depend d
  LEFT JOIN pg_class r ON refclassid = 'pg_class'::regclass AND r.oid = refobjid AND r.oid <> {owner}
  LEFT JOIN pg_proc f ON refclassid = 'pg_proc'::regclass AND f.oid = refobjid
  WHERE classid = {kind}::regclass AND objid = {code})"""

_CODE = f"""
SELECT rel, on_read, concat(more, ' ', {_MENTIONS.format(owner="rel", kind="kind", code="code")})
FROM (
  SELECT ev_class AS rel, ev_type = '1' AS on_read, 'pg_rewrite' AS kind, oid AS code,
    CASE WHEN ev_type <> '1' THEN 'update' END AS more FROM pg_rewrite
  UNION ALL SELECT polrelid, true, 'pg_policy', oid, NULL FROM pg_policy
  UNION ALL SELECT adrelid, false, 'pg_attrdef', oid, NULL FROM pg_attrdef
    WHERE adbin::text ~ 'funcid [0-9]{{5}}'
  UNION ALL SELECT tgrelid, false, 'pg_trigger', oid,
    CASE WHEN tgnargs > 0 THEN 'update ' || replace(encode(tgargs, 'escape'), chr(92) || '000', ' ') END
    FROM pg_trigger WHERE NOT tgisinternal AND NOT starts_with(tgname, '{OURS}')) x
WHERE rel >= 16384 ORDER BY 1, 2, 3"""

_ROUTINES = f"""
SELECT proname::text, provolatile = 'v', CASE WHEN prosrc <> '' THEN prosrc
  ELSE concat('update ', {_MENTIONS.format(owner=0, kind="'pg_proc'", code="p.oid")}) END
FROM pg_proc p JOIN pg_namespace n ON n.oid = pronamespace JOIN pg_language l ON l.oid = prolang
WHERE {_APPS_SCHEMA} AND lanname NOT IN ('c', 'internal') AND provolatile <> 'i'"""

# It runs as its owner, so that every role can write. A migration may drop one of the columns.
_FUNCTION = """CREATE OR REPLACE FUNCTION {name}() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
  changed bigint;
  old_text text;
  new_text text;
BEGIN
  BEGIN
    IF TG_OP IN ('UPDATE', 'DELETE') THEN
      SELECT count(*), string_agg({keys}, ' ') INTO changed, old_text
      FROM (SELECT {columns} FROM old_rows t LIMIT {limit} + 1) r;
    END IF;
    IF TG_OP IN ('UPDATE', 'INSERT') THEN
      SELECT count(*), string_agg({keys}, ' ') INTO changed, new_text
      FROM (SELECT {columns} FROM new_rows t LIMIT {limit} + 1) r;
    END IF;
  EXCEPTION WHEN undefined_column THEN
    changed := NULL;
  END;
  IF changed IS NULL OR changed > {limit} THEN
    {report_table};
  ELSIF changed > 0 THEN
    {report_rows};
  END IF;
  RETURN NULL;
END $$"""

_KEY = (
    """'{label}=' || CASE WHEN {text} ~ '^-?[0-9]{{1,19}}$' THEN {text}"""
    """ ELSE '#' || left(encode(sha256(convert_to({text}, 'UTF8')), 'hex'), 16) END"""
)
_TRANSITIONS = {
    "insert": "REFERENCING NEW TABLE AS new_rows",
    "update": "REFERENCING OLD TABLE AS old_rows NEW TABLE AS new_rows",
    "delete": "REFERENCING OLD TABLE AS old_rows",
    "truncate": "",
}

_GRANTS = f"""DO $$
DECLARE
  role_name text;
BEGIN
  FOR role_name IN
    SELECT DISTINCT CASE grantee WHEN 0 THEN 'PUBLIC' ELSE grantee::regrole::text END
    FROM pg_class c, aclexplode(coalesce(relacl, acldefault('r', relowner)))
    WHERE EXISTS (SELECT FROM pg_trigger WHERE tgrelid = c.oid AND starts_with(tgname, '{OURS}'))
  LOOP
    EXECUTE 'GRANT USAGE ON SCHEMA {_HOME} TO ' || role_name;
    EXECUTE 'GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {_HOME} TO ' || role_name;
  END LOOP;
END $$"""


class PostgreSQL(Dialect):
    name = "postgres"
    outbox, caches = f"{_HOME}.outbox", f"{_HOME}.caches"
    now = "extract(epoch FROM statement_timestamp())::bigint"
    new_id = "gen_random_uuid()::text"
    isolation_level = "current_setting('transaction_isolation')"

    def read_schema(self, link: Link) -> Schema:
        [(database, is_replica, has_outbox, has_rights)] = link.query(_ABOUT)
        keys, code = defaultdict(list), defaultdict[tuple[int, bool], str](str)
        for oid, column, type_name, is_unique in link.query(_KEYS):
            keys[oid].append((column, _KINDS.get(type_name), is_unique))
        for oid, on_read, text in link.query(_CODE):
            code[oid, on_read] += f"{text} "
        tables, views = set(), set()
        for oid, schema, name, kind, is_foreign, triggers, parents in link.query(_RELATIONS):
            if kind == "v":
                views.add(View(name, code[oid, True], code[oid, False]))
                continue
            table = Table(
                name,
                schema,
                key_columns(keys[oid]),
                frozenset(triggers),
                takes_triggers=kind != "m" and not is_foreign,
                on_read={"f": None, "m": ""}.get(kind, code[oid, True]),
                on_write=None if kind == "f" else code[oid, False],
                parents=tuple(sorted(parents)),
            )
            tables.add(table)
        return Schema(
            database,
            frozenset(tables),
            frozenset(views),
            frozenset(Routine(name, source, writes) for name, writes, source in link.query(_ROUTINES)),
            frozenset(Cascade(*row) for row in link.query(_CASCADES)),
            has_outbox=has_outbox,
            can_drain=has_outbox and has_rights and not is_replica,
            is_replica=is_replica,
        )

    def keeps_snapshot(self, link: Link) -> bool:
        return link.query("SHOW transaction_isolation")[0][0] in ("repeatable read", "serializable")

    def triggers(self, table: Table) -> dict[str, list[str]]:
        columns = [column for column, _ in table.keys]
        prefix, place = trigger_prefix(columns), _place(table)
        function = f"{_HOME}.{prefix}"
        keys = [
            _KEY.format(label=each.lower(), text=f'rtrim(r."{each}"::text COLLATE "C")') for each in columns
        ]
        definition = _FUNCTION.format(
            name=function,
            keys=f"concat_ws(' ', {', '.join(keys) or 'NULL'})",
            columns=", ".join(f't."{column}"' for column in columns),
            limit=MAX_ROWS,
            report_table=self.report("TG_TABLE_NAME"),
            report_rows=self.report("TG_TABLE_NAME", "old_text", "new_text"),
        )
        return {
            f"{prefix}_{event}": [
                definition,
                f"REVOKE ALL ON FUNCTION {function}() FROM PUBLIC",
                f"CREATE TRIGGER {prefix}_{event} AFTER {event.upper()} ON {place} {transitions}"
                f" FOR EACH STATEMENT EXECUTE FUNCTION {function}()",
                # Bulk loaders turn ordinary triggers off with session_replication_role.
                f"ALTER TABLE {place} ENABLE ALWAYS TRIGGER {prefix}_{event}",
            ]
            for event, transitions in _TRANSITIONS.items()
        }

    def drop_trigger(self, table: Table, name: str) -> str:
        return f"DROP TRIGGER IF EXISTS {name} ON {_place(table)}"

    def create_outbox(self) -> list[str]:
        outbox, caches = outbox_columns("text", "text")
        return [
            f"CREATE SCHEMA IF NOT EXISTS {_HOME}",
            f"CREATE TABLE IF NOT EXISTS {self.outbox} {outbox}",
            f"CREATE TABLE IF NOT EXISTS {self.caches} {caches}",
        ]

    def drop_outbox(self) -> list[str]:
        return [f"DROP SCHEMA IF EXISTS {_HOME} CASCADE"]

    def share_outbox(self) -> list[str]:
        return [_GRANTS]

    def delete_from_outbox(self, cache: str, ids: str) -> str:
        """It needn't be flushed: if the server crashes and forgets it, rows are only delivered twice."""
        rows = f"cache = '{cache}' AND id IN"
        return (
            f"WITH done AS (DELETE FROM {self.outbox} WHERE {rows}"
            f" (SELECT id FROM {self.outbox} WHERE {rows} ({ids}) FOR UPDATE SKIP LOCKED))"
            " SELECT set_config('synchronous_commit', 'off', true)"
        )


def _place(table: Table) -> str:
    return f"{quoted(table.schema)}.{quoted(table.name)}"
