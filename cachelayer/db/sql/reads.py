"""The names that a result depends on because it ran a query."""

import re
from collections.abc import Iterator, Sequence
from enum import Enum
from typing import Any, NamedTuple
from uuid import UUID

from sqlglot import exp

from cachelayer.db.sql.catalog import Catalog, Reach
from cachelayer.db.sql.conditions import Matches, Parameter, narrow
from cachelayer.db.sql.parameters import Place
from cachelayer.db.sql.parsing import parse
from cachelayer.db.sql.schema import Kind
from cachelayer.serialization.table_names import ANY_READ, ANY_WRITE, all_rows, key_prefix, key_value

# MySQL compares a longer one with an integer as floating point.
_is_exact_number = re.compile(r"[-+]?[0-9]{1,15}").fullmatch


class _Lookup(NamedTuple):
    """A table that is read by key."""

    any_row: bytes
    all_rows: bytes
    matches: list[tuple[bytes, Kind, tuple[Parameter | int | str, ...]]]


class Read(NamedTuple):
    """What every run of one shape of query reads."""

    names: frozenset[bytes]
    lookups: tuple[_Lookup, ...] = ()
    unknown: frozenset[str] = frozenset()
    """The tables that aren't in the catalog."""

    def add_to(self, names: set[bytes], places: Sequence[Sequence[Place]], parameters: Any) -> None:
        names |= self.names
        for lookup in self.lookups:
            try:
                rows = [
                    prefix + _canonical(value, kind)
                    for prefix, kind, given in lookup.matches
                    for value in _values(given, places, parameters)
                    if value is not None
                ]
            except (LookupError, TypeError, ValueError):
                names.add(lookup.any_row)
            else:
                names.add(lookup.all_rows)
                names.update(rows)


UNKNOWN_READ = Read(frozenset([ANY_READ, ANY_WRITE]))


def analyse_read(catalog: Catalog, text: str, dialect: str) -> Read:
    reach, lookups, unknown = Reach(), list[_Lookup](), set[str]()
    tree = parse(text, dialect)
    if not isinstance(tree, exp.Query) or any(each.args.get("field") for each in tree.find_all(exp.In)):
        return UNKNOWN_READ
    catalog.follow_calls(reach, text.lower())
    defined_here = {cte.alias.lower() for cte in tree.find_all(exp.CTE)}
    nodes = [node for node in tree.find_all(exp.Table) if isinstance(node.this, exp.Identifier)]
    if any(is_elsewhere(catalog, node, dialect) for node in nodes):
        return UNKNOWN_READ
    keys = {id(node): catalog.keys(name) for node in nodes if (name := node.name.lower()) not in defined_here}
    narrowed: dict[int, Matches] = {}
    for select in tree.find_all(exp.Select):
        narrowed |= narrow(select, keys)
    for node in nodes:
        name = node.name.lower()
        if catalog.is_ignored(name):
            continue
        catalog.follow_read(reach, name)
        if matches := narrowed.get(id(node)):
            table = catalog.name_of(name)
            prefixed = [(key_prefix(table, column), kind, values) for column, kind, values in matches]
            lookups.append(_Lookup(table, all_rows(table), prefixed))
        elif catalog.has_table(name):
            reach.reads.add(name)
        elif not (catalog.knows(name) or name in defined_here or name == "dual"):
            unknown.add(name)
    names = {catalog.name_of(name) for name in reach.reads if not catalog.is_ignored(name)}
    if unknown or reach.reads_anything or re.search(r"\b(dblink|crosstab|query_to_xml)", text, re.I):
        names.add(ANY_WRITE)
    if names or lookups:
        names.add(ANY_READ)
    return Read(frozenset(names), tuple(lookups), frozenset(unknown))


def is_elsewhere(catalog: Catalog, table: exp.Table, dialect: str) -> bool:
    """Whether it is in another database. On PostgreSQL the prefix is only a schema."""
    return dialect != "postgres" and table.db.lower() not in ("", "main", catalog.schema.database.lower())


def _values(
    given: tuple[Parameter | int | str, ...], places: Sequence[Sequence[Place]], parameters: Any
) -> Iterator[object]:
    for each in given:
        if not isinstance(each, Parameter):
            yield each
        elif not each.is_array:
            yield from map(parameters.__getitem__, places[each.number])
        elif isinstance(array := parameters[places[each.number][0]], list):
            yield from array
        else:
            raise TypeError


def _canonical(value: object, kind: Kind) -> bytes:
    """As a trigger spells the key that the database takes to be equal. Raises if that isn't certain."""
    if isinstance(value, Enum):  # Some drivers send its name, and others its value.
        raise TypeError
    if kind is Kind.INTEGER:
        if isinstance(value, int) or (isinstance(value, str) and _is_exact_number(value)):
            return b"%d" % int(value)
    elif kind is Kind.TEXT:
        if isinstance(value, str):
            return key_value(str.encode(value))
    elif isinstance(value, UUID | str):
        return key_value(str(value if isinstance(value, UUID) else UUID(value)).encode())
    raise TypeError
