"""Which rows of each table a query can depend on, going by its conditions on key columns."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from sqlglot import exp

from cachelayer.db.sql.parameters import PREFIX
from cachelayer.db.sql.schema import Kind

_TYPE = exp.DataType.Type
_CASTS = {
    **dict.fromkeys([_TYPE.SMALLINT, _TYPE.INT, _TYPE.BIGINT], Kind.INTEGER),
    **dict.fromkeys([_TYPE.TEXT, _TYPE.VARCHAR], Kind.TEXT),
    _TYPE.UUID: Kind.UUID,
}


class Parameter(NamedTuple):
    number: int
    """An index into a shape's `places`."""
    is_array: bool = False


class Match(NamedTuple):
    """The column has one of these values."""

    column: str
    kind: Kind
    values: tuple[Parameter | int | str, ...]


Matches = tuple[Match, ...]
"""A row matters only if it satisfies one of them. If there are none, every row matters."""


class Source:
    """One mention of a table in a `FROM` or `JOIN`."""

    def __init__(self, node: exp.Table, keys: Mapping[str, Kind]) -> None:
        self.node, self.keys, self.alias = node, keys, node.alias_or_name.lower()
        self.conditions: list[exp.Expr] = []
        self.matches: Matches = ()

    def key_in(self, node: exp.Expr) -> str | None:
        """A bare column that this table has is its own, or else the statement is ambiguous and fails."""
        node = node.unnest()
        is_own = type(node) is exp.Column and node.table.lower() in ("", self.alias) and not node.db
        return node.name.lower() if is_own and node.name.lower() in self.keys else None


def narrow(select: exp.Select, keys: Mapping[int, Mapping[str, Kind]]) -> dict[int, Matches]:
    """For the tables directly in a query. `keys` and the result go by the `id` of a table's node."""
    joins: list[exp.Join] = select.args.get("joins") or []
    first = next((part.this for part in select.iter_expressions() if isinstance(part, exp.From)), None)
    nodes = [node for node in (first, *(join.this for join in joins)) if node is not None]
    aliases = [node.alias_or_name.lower() for node in nodes]
    sources = [
        Source(node, keys[id(node)])
        for node in nodes
        if keys.get(id(node))
        and not node.alias_column_names
        and aliases.count(node.alias_or_name.lower()) == 1
    ]
    # An outer join keeps the rows of one side whatever `ON` says, so `ON` narrows only the other side.
    is_one_sided = all(join.side in ("", "LEFT") for join in joins)
    for source in sources:
        if where := select.args.get("where"):
            source.conditions.append(where.this)
        for join in joins if is_one_sided else ():
            if (on := join.args.get("on")) and (join.this is source.node or not join.side):
                source.conditions.append(on)
    for _ in sources:  # One table's keys can narrow the next, as `b.a_id = a.id AND a.id = 1` does.
        for source in sources:
            source.matches = source.matches or _best(source, source.conditions, sources)
    return {id(source.node): source.matches for source in sources}


def _best(source: Source, conditions: list[exp.Expr], others: list[Source]) -> Matches:
    """All the conditions hold, so any one of them will do."""
    columns = list(source.keys)
    found = filter(None, (_matches(source, condition.unnest(), others) for condition in conditions))
    return min(found, key=lambda matches: max(columns.index(match.column) for match in matches), default=())


def _matches(source: Source, condition: exp.Expr, others: list[Source]) -> Matches:
    if isinstance(condition, exp.And):
        return _best(source, list(condition.flatten()), others)
    if isinstance(condition, exp.Or):
        branches = [_matches(source, branch, others) for branch in condition.flatten()]
        return sum(branches, ()) if all(branches) else ()
    for side, nodes in _comparisons(condition):
        if column := source.key_in(side):
            kind = source.keys[column]
            values = [_values(node, kind, others) for node in nodes]
            if values and all(values):
                return (Match(column, kind, sum(values, ())),)
    return ()


def _comparisons(condition: exp.Expr) -> Iterator[tuple[exp.Expr, list[exp.Expr]]]:
    if isinstance(condition, exp.EQ):
        yield condition.this, [condition.expression]
        yield condition.expression, [condition.this]
    elif isinstance(condition, exp.In):
        yield condition.this, condition.expressions


def _values(node: exp.Expr, kind: Kind, others: list[Source]) -> tuple[Parameter | int | str, ...]:
    """Empty if they aren't known."""
    if is_array := isinstance(node, exp.Any):
        node = node.this
    node = node.unnest()
    if type(node) is exp.Cast and not node.to.expressions and _CASTS.get(node.to.this) is kind:
        node = node.this
    if isinstance(node, exp.Column) and node.name.startswith(PREFIX):
        return (Parameter(int(node.name.removeprefix(PREFIX)), is_array),)
    if is_array:
        return ()
    if isinstance(node, exp.Literal):
        if node.is_string:  # What a backslash means depends on the server's settings.
            return (node.this,) if node.this.isprintable() and "\\" not in node.this else ()
        return (int(node.this),) if node.this.isdecimal() else ()
    for other in others:
        column = other.key_in(node)
        if column and other.matches and all(each[:2] == (column, kind) for each in other.matches):
            return sum((each.values for each in other.matches), ())
    return ()
