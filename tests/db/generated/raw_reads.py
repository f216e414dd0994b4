"""A grammar of queries. It favours conditions that look as if they narrowed a table to some keys.

The database refuses a few of them, and the test leaves those out. Wherever rows are ordered, grouped or
made distinct, it is by integers: among texts that a collation calls equal, the database may pick any.
"""

import re
from decimal import Decimal
from typing import NamedTuple

from tests.db.generated.schema import (
    INTEGER,
    REFERENCES,
    TABLES,
    TEXT,
    UUID_KEY,
    VALUES,
    VIEW,
    VIEW_COLUMNS,
    primary_key,
)

_KINDS = {table: {name: each.kind for name, each in columns.items()} for table, columns in TABLES.items()}
_OUTPUTS = "id", "team_id"
"""What a subquery calls its columns, whatever they hold."""
_CASTS = {
    "postgresql": {INTEGER: ["integer", "bigint", "numeric"], TEXT: ["text", "varchar(1)", "char(2)"]},
    "mysql": {INTEGER: ["signed", "unsigned", "char"], TEXT: ["char(1)", "binary", "signed"]},
    "sqlite": {INTEGER: ["integer", "text", "real"], TEXT: ["text", "varchar", "integer"]},
}
_NULL_SAFE = {"postgresql": "IS NOT DISTINCT FROM", "mysql": "<=>", "sqlite": "IS"}
_LOOSE = {"postgresql": ['"C"'], "mysql": ["utf8mb4_general_ci"], "sqlite": ["NOCASE", "RTRIM"]}


class Source(NamedTuple):
    sql: str
    alias: str
    columns: dict


class Grammar:
    """One for each query."""

    def __init__(self, chance, vendor):
        self._chance, self._vendor, self._values, self._ctes = chance, vendor, [], []
        self._pick = chance.choice

    def _often(self, share):
        return self._chance.random() < share

    def _with_values(self, sql):
        values = [self._values[int(number)] for number in re.findall(r"<(\d+)>", sql)]
        return re.sub(r"<\d+>", "%s", sql), values

    # Values

    def _parameter(self, value):
        self._values.append(value)
        return f"<{len(self._values) - 1}>"

    def _odd(self, value, kind):
        """Another spelling, which the database may or may not take for the same key."""
        is_strict = self._vendor == "postgresql"
        if kind == INTEGER:
            spellings = [str(value), f"0{value}", f" {value}", f"+{value}", float(value), None]
            spellings += [] if is_strict else [f"{value}.0", f"{value}e0", f"{value}x", bool(value)]
            return self._pick(spellings + [Decimal(value)] * (self._vendor != "sqlite"))
        if kind == TEXT:
            spellings = [value.swapcase(), f"{value}  ", None]
            return self._pick(spellings + ([] if is_strict else [0, 1, 1.0, value.encode()]))
        return self._pick([str(value), str(value).upper(), value.hex, value.hex.upper(), None])

    def _value(self, kind):
        value = self._pick(VALUES[kind])
        if self._often(0.2):
            value = self._odd(value, kind)
        elif kind == UUID_KEY and self._vendor == "sqlite":
            value = value.hex
        if self._often(0.7) or not isinstance(value, int | str):
            sql = self._parameter(value)
        else:
            sql = "'{}'".format(value.replace("'", "''")) if isinstance(value, str) else str(value)
        if self._often(0.1) and kind != UUID_KEY:
            return f"CAST({sql} AS {self._pick(_CASTS[self._vendor][kind])})"
        return f"({sql})" if self._often(0.05) else sql

    def _list(self, kind):
        return ", ".join(self._value(kind) for _ in range(self._chance.randint(1, 3)))

    # Conditions. A scope is a list of levels of sources, with the innermost first.

    def _column(self, scope, kind=None):
        """Returns its SQL and its kind, which is another if no column has the one that is asked for."""
        sources = scope[0] if self._often(0.85) else self._pick(scope)
        found = [(each, name) for each in sources for name in each.columns]
        found = [(each, name) for each, name in found if each.columns[name] == kind] or found
        source, name = self._pick(found + [pair for pair in found if pair[1] != "score"])
        if any(each.alias == source.alias and each is not source for each in scope[0]):
            return self._column(scope[:1], kind)
        is_bare = all(name not in each.columns or each is source for each in scope[0]) and self._often(0.4)
        return name if is_bare else f"{source.alias}.{name}", source.columns[name]

    def _comparison(self, scope):
        column, kind = self._column(scope)
        value = self._value(kind)
        if self._often(0.65):
            return self._pick(
                [f"{column} = {value}"] * 3 + [f"{value} = {column}", f"{column} IN ({self._list(kind)})"]
            )
        other, other_kind = self._column(scope, kind)
        forms = [
            f"{column} IS NULL",
            f"{column} IS NOT NULL",
            f"{column} <> {value}",
            f"{column} >= {value}",
            f"{column} NOT IN ({self._list(kind)})",
            f"{column} {_NULL_SAFE[self._vendor]} {value}",
            f"COALESCE({column}, {value}) = {value}",
            f"({column}, {other}) = ({value}, {self._value(other_kind)})",
        ]
        if kind == other_kind:
            forms += [f"{column} = {other}", f"{column} IN ({value}, {other})"] * 2
        if kind == INTEGER:
            forms += [f"{column} = {value} + 1", f"{column} + 1 = {value}", f"{column} BETWEEN {value} AND 4"]
        if kind == TEXT:
            collation = self._pick(_LOOSE[self._vendor])
            forms += [f"{column} = {value} COLLATE {collation}", f"lower({column}) = {value}"] * 2
        if kind != UUID_KEY:
            forms.append(f"CAST({column} AS {self._pick(_CASTS[self._vendor][kind])}) = {value}")
        if self._vendor == "postgresql":
            array = self._parameter(self._chance.sample(VALUES[kind], 2))
            forms += [f"{column} = ANY({array})", f"{column} = ANY({array})", f"{column} <> ALL({array})"]
        else:
            forms.append(f"{column} = {value} = 0")
        return self._pick(forms)

    def _condition(self, scope, depth):
        if depth <= 0 or self._often(0.35):
            return self._comparison(scope)
        if self._often(0.2):
            if self._often(0.5):
                return f"{self._pick(['', 'NOT '])}EXISTS ({self._select(scope, depth - 1)})"
            inner = self._select(scope, depth - 1, width=1, may_limit=self._vendor != "mysql")
            return f"{self._column(scope, INTEGER)[0]} {self._pick(['IN', 'IN', 'NOT IN'])} ({inner})"
        left, right = self._condition(scope, depth - 1), self._condition(scope, depth - 1)
        forms = [f"{left} AND {right}", f"{left} OR {right}", f"({left} OR {right})"] * 3
        forms += [f"NOT ({left})", f"NOT {left} AND {right}", f"({left}) IS NOT TRUE"]
        forms.append(f"CASE WHEN {left} THEN 0 ELSE 1 END = 1")
        if self._vendor == "mysql":
            forms += [f"{left} XOR {right}", f"{left} AND {self._comparison(scope)} || {right}"]
        return self._pick(forms)

    # Queries

    def _source(self, taken, depth):
        luck, table = self._chance.random(), self._pick([*TABLES, "person", "task"])
        name, columns = table, _KINDS[table]
        if self._ctes and luck < 0.4:
            name = self._pick(self._ctes)
        elif luck > 0.95:
            name, columns = VIEW, VIEW_COLUMNS
        # The same few aliases at every level, and other tables' names, so that they shadow each other.
        aliases = [each for each in ("a", "a", "b", "c", "d", name, name, "team") if each not in taken]
        alias = self._pick(aliases)
        if depth > 0 and 0.83 < luck <= 0.95:
            return Source(f"({self._query(depth - 1)}) {alias}", alias, dict.fromkeys(_OUTPUTS, INTEGER))
        if name in self._ctes:
            columns = dict.fromkeys(_OUTPUTS, INTEGER)
        return Source(name if alias == name else f"{name} {alias}", alias, columns)

    def _link(self, sources, new):
        pairs = [
            (f"{old.alias}.{theirs}", f"{new.alias}.{ours}")
            for old in sources
            for theirs, kind in old.columns.items()
            for ours in new.columns
            if new.columns[ours] == kind
            for _ in range(1 if "score" in (ours, theirs) else 6)
        ]
        return " = ".join(self._chance.sample(self._pick(pairs), 2))

    def _from(self, depth):
        sources = [self._source([], depth)]
        sql = sources[0].sql
        for _ in range(self._pick([0, 0, 1, 1, 1, 2] if depth else [0, 0, 1])):
            new = self._source([each.alias for each in sources], depth)
            sides = ["", "INNER", "LEFT", "LEFT OUTER", "RIGHT"] + ["FULL"] * (self._vendor != "mysql")
            join, link = f"{self._pick(sides)} JOIN", self._link(sources, new)
            shared = [name for name, kind in new.columns.items() if sources[0].columns.get(name) == kind]
            if shared and len(sources) == 1 and self._often(0.2):
                sql += f" {join} {new.sql} USING ({self._pick(shared)})"
                sources.append(new)
            elif self._often(0.07):
                sql += f" CROSS JOIN {new.sql}"
                sources.append(new)
            elif self._often(0.1):
                inner = self._source([each.alias for each in (*sources, new)], 0)
                on = f"{self._link([new], inner)} AND {self._comparison([[new, inner]])}"
                sql += f" {join} ({new.sql} {self._pick(sides)} JOIN {inner.sql} ON {on}) ON {link}"
                sources += [new, inner]
            else:
                sources.append(new)
                if self._often(0.5):
                    glue = "AND" if "FULL" in join or self._often(0.85) else "OR"
                    link += f" {glue} ({self._condition([sources], min(depth, 1))})"
                sql += f" {join} {new.sql} ON {link}"
        return sql, sources

    def _select(self, outer, depth, width=2, may_limit=True, is_top=False):
        tables, sources = self._from(depth)
        scope = [sources, *outer]
        terms = [self._condition(scope, depth)] * self._often(0.85)
        if outer and self._often(0.7):
            visible = [each for each in outer[0] if each.alias not in [own.alias for own in sources]]
            terms += [self._link(visible, sources[0])] if visible else []
        if (using := re.search(r"USING \((\w+)\)$", tables)) and using[1] in sources[0].columns:
            terms.append(f"{using[1]} = {self._value(sources[0].columns[using[1]])}")  # It is of both sides.
        rest = f"FROM {tables}" + f" WHERE {' AND '.join(terms)}" * bool(terms)
        first, second = (self._column([sources], INTEGER)[0] for _ in range(2))
        if is_top and self._often(0.45):
            return f"SELECT {self._pick(['*', '*', f'{self._pick(sources).alias}.*'])} {rest}"
        luck, distinct = self._chance.random(), ""
        if luck < 0.12:
            first, second = "count(*)", f"max({second})"
        elif luck < 0.24:
            having = self._pick(["", f" HAVING count(*) = {self._value(INTEGER)}"])
            rest, second = f"{rest} GROUP BY {first}{having}", "count(*)"
        elif luck < 0.36:
            second = f"{self._pick(['rank()', 'count(*)'])} OVER (ORDER BY {second})"
        elif luck < 0.46 and depth > 0:
            second = f"({self._select(scope, depth - 1, 1, may_limit=False)} ORDER BY 1 DESC LIMIT 1)"
        elif luck < 0.54:
            distinct = "DISTINCT "
        if may_limit and self._often(0.15):
            rest += f" ORDER BY {'1, 2 DESC' if width == 2 else '1'} LIMIT 2{self._pick(['', ' OFFSET 1'])}"
        outputs = ", ".join(map("{} AS {}".format, (first, second), _OUTPUTS[:width]))
        return f"SELECT {distinct}{outputs} {rest}"

    def _query(self, depth, is_top=False):
        if self._often(0.88):
            return self._select([], depth, is_top=is_top)
        left, right = (self._select([], max(depth - 1, 0), may_limit=False) for _ in range(2))
        return f"{left} {self._pick(['UNION', 'UNION ALL', 'EXCEPT', 'INTERSECT'])} {right}"

    def query(self):
        """Returns the SQL and its parameters."""
        start = ""
        if self._often(0.03):
            start = (
                f"WITH RECURSIVE chain AS (SELECT id, boss_id AS team_id FROM person WHERE id = "
                f"{self._value(INTEGER)} UNION SELECT p.id, p.boss_id FROM person p, chain"
                " WHERE p.id = chain.team_id) "
            )
            self._ctes.append("chain")
        elif self._often(0.12):
            name = self._pick(["chosen", "chosen", "team"])
            start = f"WITH {name} AS ({self._query(1)}) "
            self._ctes.append(name)
        return self._with_values(start + self._query(self._pick([1, 1, 2]), is_top=True))

    def joined_lookup(self):
        """`a JOIN b ON a.fk = b.pk WHERE a.pk = ?`, and its near misses. Also returns the table `a`."""
        table, reference, parent = self._pick(REFERENCES)
        sources = [Source(table, "a", _KINDS[table]), Source(parent, "b", _KINDS[parent])]
        own_key, key = primary_key(table), primary_key(parent)
        if self._often(0.1):  # The column that is joined isn't unique, or has another collation.
            parent = self._pick(
                [each for each in TABLES if _KINDS[table][reference] in _KINDS[each].values()]
            )
            key = self._pick(
                [name for name, kind in _KINDS[parent].items() if kind == _KINDS[table][reference]]
            )
            sources[1] = Source(parent, "b", _KINDS[parent])
        joins = ["JOIN", "INNER JOIN", "LEFT JOIN", "LEFT JOIN", "LEFT OUTER JOIN"]
        on = " = ".join(self._chance.sample([f"a.{reference}", f"b.{key}"], 2))
        filters = [f"b.score {self._pick(['<', '>', '<>'])} {self._chance.randint(1, 4)}"] * 3
        filters += [f"b.{key} IS NULL", "b.score <> a.score", f"({self._condition([sources], 1)})"]
        on += f" {self._pick(['AND'] * 5 + ['OR'])} {self._pick(filters)}" * self._often(0.25)
        tables = f"{table} a {self._pick([*joins, 'RIGHT JOIN'])} {parent} b ON {on}"
        onward = [(alias, *each[1:]) for name, alias, _ in sources for each in REFERENCES if each[0] == name]
        keys = [f"b.{key}", f"a.{reference}"]
        scores = ["b.score"]
        if self._often(0.35):
            alias, name, third = self._pick(onward)
            tables += f" {self._pick(joins)} {third} c ON {alias}.{name} = c.{primary_key(third)}"
            keys += [f"c.{primary_key(third)}", f"{alias}.{name}"]
            scores.append("c.score")
            filters.append("c.score > 2")
        kind = _KINDS[table][own_key]
        lookup = f"= {self._value(kind)}" if self._often(0.7) else f"IN ({self._list(kind)})"
        rest = f"FROM {tables} WHERE a.{own_key} {lookup}" + f" AND {self._pick(filters)}" * self._often(0.3)
        scores, some_keys = ", ".join(scores), ", ".join(self._chance.sample(keys, 2))
        forms = [
            *[f"SELECT {outputs} {rest}" for outputs in ("*", "b.*", "a.*", "a.*, b.*", scores)],
            *[f"SELECT {scores}, {', '.join(keys)} {rest}", f"SELECT {some_keys}, {scores} {rest}"] * 2,
            f"SELECT a.{reference}, {scores} {rest}",
            f"SELECT a.score AS {key}, {scores} {rest}",
            f"SELECT count(*), max(b.score) {rest}",
            f"SELECT DISTINCT b.score {rest}",
            f"SELECT b.{key}, sum(b.score) OVER () {rest}",
            f"SELECT * FROM (SELECT b.{key}, b.score {rest}) b WHERE score > 2",
        ]
        if _KINDS[parent][key] == INTEGER:
            ordered = f"SELECT b.score, b.{key} {rest} ORDER BY 1, 2 LIMIT 1"
            forms += [ordered, ordered, f"{ordered} OFFSET 1", f"SELECT b.{key} + 1 AS {key}, b.score {rest}"]
            forms.append(f"SELECT b.{key}, max(b.score) {rest} GROUP BY b.{key} HAVING max(b.score) > 2")
        return *self._with_values(self._pick(forms)), table
