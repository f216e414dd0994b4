"""The tables that a statement may change."""

from sqlglot import exp

from cachelayer.db.sql import words
from cachelayer.db.sql.catalog import ALL_COLUMNS, Catalog, Reach
from cachelayer.db.sql.effects import UNKNOWN_WRITE, Write
from cachelayer.db.sql.parsing import parse
from cachelayer.db.sql.reads import is_elsewhere

_PARSED = "insert", "update", "delete"
_NAME_THEIR_TABLES = {*_PARSED, "select", "with", "merge", "replace", "truncate", "copy", "load", "refresh"}


def analyse_calls(catalog: Catalog, text: str) -> Write | None:
    """A query writes if it calls a function that does."""
    catalog.follow_calls(reach := Reach(), text.lower())
    return _write(catalog, reach) if reach.writes or reach.writes_anything else None


def analyse_write(catalog: Catalog, shape: str, dialect: str) -> Write:
    reach, text = Reach(), shape.lower()
    first = words.first_word(text)
    tree = parse(shape, dialect) if first in _PARSED else None
    if tree and (table := _sole_target(tree)):
        if is_elsewhere(catalog, table, dialect):
            return UNKNOWN_WRITE
        name, replaces = table.name.lower(), dialect == "sqlite" and "replace" in text
        catalog.follow_write(reach, name, first == "delete" or replaces, _updated_columns(tree))
        own = set(reach.writes)
        catalog.follow_calls(reach, text)
        is_plain = catalog.is_table(name) and reach.writes == own <= {name, *reach.cascades}
        return _write(catalog, reach, name if is_plain and not reach.writes_anything else None)
    if catalog.names_another_database(text):
        return UNKNOWN_WRITE
    catalog.follow_code(reach, f"update {text}" if first != "select" else text)
    if first == "call":
        reach.writes_anything |= not any(map(catalog.has_routine, words.calls_in(text)))
    elif first not in _NAME_THEIR_TABLES and not words.has_several_statements(text):
        reach.writes_anything = True
    if "truncate" not in text:
        return _write(catalog, reach)
    if "cascade" in text:  # It follows every foreign key, whatever the key's action.
        reach.writes_anything = True
    return _write(catalog, reach)._replace(unreported=frozenset(reach.writes if dialect == "mysql" else ()))


def _write(catalog: Catalog, reach: Reach, target: str | None = None) -> Write:
    return Write(
        frozenset(reach.writes),
        target,
        unreported=frozenset(() if catalog.reports_cascades else reach.cascades),
        unknown=frozenset(name for name in reach.writes if not catalog.knows(name)),
        has_transactions=all(map(catalog.has_transactions, reach.writes)),
        anything=reach.writes_anything,
    )


def _sole_target(tree: exp.Expr) -> exp.Table | None:
    """MySQL can update or delete from several tables at once, and PostgreSQL can write in a `WITH`."""
    table = tree.this.this if isinstance(tree.this, exp.Schema) else tree.this
    if not (isinstance(tree, exp.Insert | exp.Update | exp.Delete) and isinstance(table, exp.Table)):
        return None
    has_several = table.args.get("joins") or tree.args.get("tables") or tree.args.get("using")
    has_inner_write = len(list(tree.find_all(exp.Insert, exp.Update, exp.Delete))) > 1
    return None if has_several or has_inner_write or not isinstance(table.this, exp.Identifier) else table


def _updated_columns(tree: exp.Expr) -> set[str] | None:
    if not isinstance(tree, exp.Update):
        return ALL_COLUMNS if tree.args.get("conflict") else set()
    return {column.name.lower() for each in tree.expressions for column in each.find_all(exp.Column)}
