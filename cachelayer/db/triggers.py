"""The statements that install and remove the triggers."""

from cachelayer.db.dialects import Dialect
from cachelayer.db.sql.catalog import Catalog


def installation(dialect: Dialect, catalog: Catalog, from_scratch: bool) -> list[str]:
    """Unless `from_scratch`, it leaves alone the tables whose triggers are current, and so takes no lock."""
    tables = sorted(catalog.schema.tables, key=lambda table: (table.schema, table.name))
    wanted = [
        table
        for table in tables
        if table.takes_triggers
        and (table.triggers or not catalog.is_ignored(table.name.lower()))
        and (from_scratch or not dialect.has_triggers(table))
    ]
    if catalog.schema.has_outbox and not wanted:
        return dialect.share_outbox()
    drops, creations = [], []
    for table in wanted:
        triggers = dialect.triggers(table)
        drops += [dialect.drop_trigger(table, name) for name in sorted({*table.triggers, *triggers})]
        creations += [statement for statements in triggers.values() for statement in statements]
    # The last one stands for all that was written while a table had no triggers.
    statements = [*dialect.create_outbox(), *drops, *creations, *dialect.share_outbox(), dialect.report("''")]
    return list(dict.fromkeys(statements))


def removal(dialect: Dialect, catalog: Catalog) -> list[str]:
    drops = [dialect.drop_trigger(table, name) for table in catalog.schema.tables for name in table.triggers]
    return sorted(drops) + dialect.drop_outbox()
