"""Random statements and writes through SQLAlchemy's Core and ORM."""

from contextlib import contextmanager
from importlib import import_module

import sqlalchemy as sa
from sqlalchemy import orm

from tests.db.generated.schema import (
    INTEGER,
    REFERENCES,
    TABLES,
    TEXT,
    VALUES,
    Operation,
    primary_key,
)
from tests.db.libraries import SQLAlchemyLibrary

_registry = orm.registry()
_TYPES = {INTEGER: sa.Integer, TEXT: sa.String}


def _column(table, name):
    kind, parent, _ = TABLES[table][name]
    reference = [sa.ForeignKey(f"{parent}.{primary_key(parent)}")] if parent else []
    is_key = name == primary_key(table)
    return sa.Column(name, _TYPES.get(kind, sa.Uuid), *reference, primary_key=is_key, autoincrement=False)


_TABLES = {t: sa.Table(t, _registry.metadata, *(_column(t, name) for name in TABLES[t])) for t in TABLES}
_MODELS = {table: type(table.title(), (), {}) for table in TABLES}


def _map(table):
    relations = {
        name.removesuffix("_id"): orm.relationship(
            _MODELS[parent], remote_side=_TABLES[parent].c[primary_key(parent)], viewonly=True
        )
        for child, name, parent in REFERENCES
        if child == table
    }
    _registry.map_imperatively(_MODELS[table], _TABLES[table], properties=relations)


for _table in TABLES:
    _map(_table)


def _fields(row):
    return row and tuple(getattr(row, name) for name in TABLES[type(row).__name__.lower()])


def _condition(chance, sources, depth=2):
    """`sources` are pairs of a table's name and its alias."""
    if depth and chance.random() < 0.5:
        left, right = (_condition(chance, sources, depth - 1) for _ in range(2))
        return chance.choice([left & right, left | right, left | right, left & ~right])
    table, alias = chance.choice(sources)
    name = chance.choice(list(TABLES[table]))
    column, (one, other) = alias.c[name], chance.sample(VALUES[TABLES[table][name].kind], 2)
    rare = [column.is_(None), column != one, column.in_([]), sa.cast(column, sa.String(1)) == "1"]
    return chance.choice([column == one, column == one, column.in_([one, other]), chance.choice(rare)])


def _neighbour(chance, table, alias):
    """A table that a reference links to this one, a new alias of it, and the condition that joins them."""
    links = [(name, parent, primary_key(parent)) for child, name, parent in REFERENCES if child == table]
    links += [(primary_key(table), child, name) for child, name, parent in REFERENCES if parent == table]
    ours, other, theirs = chance.choice(links)
    joined = _TABLES[other].alias()
    return other, joined, alias.c[ours] == joined.c[theirs]


class _Text:
    """Compiles a statement only when a failure is shown."""

    def __init__(self, statement, dialect):
        self._statement, self._dialect = statement, dialect

    def __str__(self):
        compiled = self._statement.compile(dialect=self._dialect)
        return f"{compiled} {compiled.params}"


class SQLAlchemyApp(SQLAlchemyLibrary):
    refusals = (sa.exc.DBAPIError,)

    @contextmanager
    def _session(self):
        """In this thread's open transaction, if it has one."""
        bind = getattr(self._open, "connection", None) or self.engine
        with orm.Session(bind, join_transaction_mode="rollback_only") as session:
            yield session
            session.commit()

    def _reading(self, statement, table=None, convert=tuple):
        def run():
            with self._session() as session:
                return [convert(row) for row in session.execute(statement)]

        return Operation(_Text(statement, self.engine.dialect), run, table)

    def read(self, chance):
        table = chance.choice(list(TABLES))
        sources = [(table, tables := _TABLES[table])]
        for _ in range(chance.choice([0, 1, 1, 2])):
            other, alias, on = _neighbour(chance, *chance.choice(sources))
            sources.append((other, alias))
            on = on & _condition(chance, sources, 0) if chance.random() < 0.4 else on
            is_full = chance.random() < 0.15 and self.database.vendor != "mysql"
            tables = tables.join(alias, on, isouter=chance.random() < 0.5, full=is_full)
        scores, luck = [alias.c.score for _, alias in sources], chance.random()
        query = sa.select(*scores).select_from(tables).where(_condition(chance, sources))
        if luck < 0.2:
            other, alias, on = _neighbour(chance, *chance.choice(sources))
            exists = sa.exists().where(on, _condition(chance, [(other, alias)], 1))
            query = query.where(chance.choice([exists, ~exists]))
        elif luck < 0.3:
            query = query.union_all(sa.select(*scores).select_from(tables).where(_condition(chance, sources)))
        elif luck < 0.45:
            query = query.add_columns(sa.func.rank().over(order_by=scores[0]).label("id"))
            inner = chance.choice([query.subquery, query.cte])()
            query = sa.select(inner).where(inner.c.id == 1)
        elif luck < 0.55:
            query = query.order_by(*scores).limit(2).offset(1)
        elif luck < 0.65:
            query = query.add_columns(sa.func.count()).group_by(*scores)
        else:
            query = query.add_columns(*(alias.c[primary_key(name)] for name, alias in sources))
        return self._reading(query)

    def joined_lookup(self, chance):
        table, name, parent = chance.choice(REFERENCES)
        model, other, name = _MODELS[table], orm.aliased(_MODELS[parent]), name.removesuffix("_id")
        key, luck = chance.choice(VALUES[TABLES[table][primary_key(table)].kind]), chance.random()
        relation, is_chosen = getattr(model, name), getattr(model, primary_key(table)) == key
        if luck < 0.5:
            loader = chance.choice([orm.joinedload, orm.joinedload, orm.selectinload, orm.lazyload])
            options = {"innerjoin": chance.random() < 0.5} if loader is orm.joinedload else {}
            query = sa.select(model).where(is_chosen).options(loader(relation, **options))
            return self._reading(query, table, lambda row: (_fields(row[0]), _fields(getattr(row[0], name))))
        outputs = [other.score, *[getattr(other, primary_key(parent))] * chance.randrange(2)]
        relation = relation.of_type(other)
        relation = relation.and_(other.score > 2) if luck < 0.65 else relation
        query = sa.select(*outputs).select_from(model).join(relation, isouter=chance.random() < 0.5)
        return self._reading(query.where(is_chosen, *[other.score < 3] * (luck > 0.85)), table)

    def write(self, chance, rows, table):
        model, key, vendor = _MODELS[table], primary_key(table), self.database.vendor
        (name, value), (column, wanted) = rows.change(table), rows.filter(table)
        is_chosen, new, mixed = (
            getattr(model, column) == wanted,
            rows.new_rows(table),
            rows.new_or_old_rows(table),
        )
        chosen = sa.select(model).where(is_chosen).order_by(getattr(model, key))

        def add(session):
            for values in new:
                session.add(row := model())
                for pair in values.items():
                    setattr(row, *pair)

        def assign(session):
            for row in session.scalars(chosen).all():
                setattr(row, name, value)

        def delete_rows(session):
            for row in session.scalars(chosen).all():
                session.delete(row)

        def update(session):
            session.execute(sa.update(model).where(is_chosen).values({name: value}))

        def delete(session):
            session.execute(sa.delete(model).where(is_chosen))

        def bulk_insert(session):
            session.execute(sa.insert(model), new)

        def bulk_update(session):
            core = _TABLES[table]
            statement = core.update().where(core.c[key] == sa.bindparam("chosen"))
            session.execute(statement, [{"chosen": row[key], "score": row["score"]} for row in mixed])

        def upsert(session):
            insert = import_module(f"sqlalchemy.dialects.{vendor}").insert(_TABLES[table]).values(mixed)
            if vendor == "mysql":
                session.execute(insert.on_duplicate_key_update({name: insert.inserted[name]}))
            else:
                session.execute(
                    insert.on_conflict_do_update(index_elements=[key], set_={name: insert.excluded[name]})
                )

        write = chance.choice(
            [add, assign, assign, delete_rows, update, delete, bulk_insert, bulk_update, upsert]
        )

        def run():
            with self._session() as session:
                write(session)

        given = f"{name} = {value!r} where {column} = {wanted!r}, or {new}, {mixed}"
        return Operation(f"{write.__name__} {table}: {given}", run, table)
