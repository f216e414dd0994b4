"""Random querysets and writes through Django's models."""

import sys
from functools import cache

from django.apps import AppConfig
from django.apps.registry import Apps
from django.db import Error, models
from django.db.models import Count, Exists, F, FilteredRelation, Max, OuterRef, Q, Subquery, Window
from django.db.models.functions import Rank

from tests.db.generated.schema import (
    INTEGER,
    REFERENCES,
    TABLES,
    TEXT,
    VALUES,
    Operation,
    primary_key,
)
from tests.db.libraries import DjangoLibrary

# Django itself carries out the actions of `task`. The other tables leave theirs to the database.
_ACTIONS = {"CASCADE": models.CASCADE, "SET NULL": models.SET_NULL}


def _field(found, table, name):
    kind, parent, on_delete = TABLES[table][name]
    if parent:
        action = _ACTIONS[on_delete] if on_delete and table == "task" else models.DO_NOTHING
        related_name = f"{table}_by_{name}"
        return models.ForeignKey(found.get(parent, "self"), action, null=True, related_name=related_name)
    field = {INTEGER: models.IntegerField, TEXT: models.TextField}.get(kind, models.UUIDField)
    return field(primary_key=True) if name == primary_key(table) else field(null=True)


@cache
def _models():
    """In a registry of their own, since only an installed app's models get reverse relations."""
    registry, found = Apps([AppConfig(__package__, sys.modules[__package__])]), {}
    for table, columns in TABLES.items():
        meta = type("Meta", (), {"apps": registry, "app_label": "generated", "db_table": table})
        fields = {name.removesuffix("_id"): _field(found, table, name) for name in columns}
        found[table] = type(table.title(), (models.Model,), {"__module__": __name__, "Meta": meta, **fields})
    return found


def _forward(table):
    return [(name.removesuffix("_id"), parent) for child, name, parent in REFERENCES if child == table]


def _backward(table):
    return [(f"{child}_by_{name}", child) for child, name, parent in REFERENCES if parent == table]


def _fields(row):
    return row and tuple(getattr(row, name) for name in TABLES[row._meta.db_table])


def _follow(row, names):
    found = [_fields(row)]
    for name in names:
        try:
            row = row and getattr(row, name)
        except models.ObjectDoesNotExist:
            row = None
        found.append(_fields(row))
    return tuple(found)


class DjangoApp(DjangoLibrary):
    refusals = (Error,)

    def _all(self, table):
        return _models()[table].objects.using(self.alias)

    def _path(self, chance, table):
        steps = []
        for _ in range(chance.choice([0, 0, 1, 1, 2])):
            step, table = chance.choice(_forward(table) * 2 + _backward(table))
            steps.append(step)
        name = chance.choice(list(TABLES[table]))
        return "__".join([*steps, name]), TABLES[table][name]

    def _condition(self, chance, table, depth=2):
        if depth and chance.random() < 0.5:
            left, right = (self._condition(chance, table, depth - 1) for _ in range(2))
            return chance.choice([left & right, left | right, left | right, left & ~right, left ^ right])
        path, (kind, parent, _) = self._path(chance, table)
        one, other = chance.sample(VALUES[kind], 2)
        lookups = [("exact", one)] * 3 + [("exact", str(one)), ("in", [one, other, None]), ("isnull", True)]
        lookup, value = chance.choice([*lookups, ("iexact" if kind == TEXT and not parent else "gt", one)])
        return Q(**{f"{path}__{lookup}": value})

    def read(self, chance):
        table = chance.choice(list(TABLES))
        rows, luck = self._all(table).filter(self._condition(chance, table)), chance.random()
        outputs = ["pk", "score", self._path(chance, table)[0]]
        if luck < 0.3 and _backward(table):
            relation, child = chance.choice(_backward(table))
            children = self._all(child).filter(**{relation.partition("_by_")[2]: OuterRef("pk")})
            children = children.filter(self._condition(chance, child, 0))
            if luck < 0.08:
                rows = rows.prefetch_related(relation)
                return Operation(
                    f"{rows.query}, prefetching {relation}",
                    lambda: [
                        (row.pk, _fields(c)) for row in rows.all() for c in getattr(row, relation).all()
                    ],
                )
            best = Subquery(children.order_by("-score").values("score")[:1])
            more = chance.choice([Exists(children), ~Exists(children), best, Count(relation)])
            rows, outputs = rows.annotate(more=more), ["pk", "more"]
        elif luck < 0.4:
            others = self._all(table).filter(self._condition(chance, table, 0))
            rows, outputs = chance.choice([rows.union, rows.difference])(others), ["pk", "score"]
        elif luck < 0.5:
            rows = rows.annotate(rank=Window(Rank(), order_by="score")).filter(rank__lte=2)
            outputs = ["pk", "rank"]
        elif luck < 0.6:
            rows, outputs = rows.order_by("score")[1:3], ["score"]
        elif luck < 0.7:
            return Operation(f"totals of {rows.query}", lambda: [rows.aggregate(Count("pk"), Max("score"))])
        rows = rows.values_list(*outputs)
        return Operation(str(rows.query), lambda: list(rows.all()))

    def joined_lookup(self, chance):
        table = chance.choice(REFERENCES)[0]
        name, parent = chance.choice(_forward(table))
        names = [name, *[chance.choice(_forward(parent))[0] for _ in _forward(parent)[: chance.randrange(2)]]]
        key, path = chance.choice(VALUES[TABLES[table][primary_key(table)].kind]), "__".join(names)
        rows, luck = self._all(table).filter(pk=key), chance.random()
        high = Q(**{f"{name}__score__gt": 2})
        if chance.random() < 0.3:
            rows = rows.filter(chance.choice([high, ~high]))
        if luck < 0.6:
            rows = rows.select_related(path) if luck < 0.45 else rows
            return Operation(
                f"{rows.query}, following {path}", lambda: [_follow(row, names) for row in rows.all()], table
            )
        if luck < 0.7:
            rows, path = rows.annotate(chosen=FilteredRelation(name, condition=high)), "chosen"
        rows = rows.values_list(f"{path}__score", *[f"{path}__pk"] * chance.randrange(2))
        return Operation(str(rows.query), lambda: list(rows.all()), table)

    def write(self, chance, rows, table):
        model, every, key = _models()[table], self._all(table), primary_key(table)
        (name, value), (column, wanted) = rows.change(table), rows.filter(table)
        chosen, new, mixed = (
            every.filter(**{column: wanted}),
            rows.new_rows(table),
            rows.new_or_old_rows(table),
        )
        target = {} if self.database.vendor == "mysql" else {"unique_fields": [key]}

        def create():
            every.create(**new[0])

        def save():
            for row in chosen.order_by("pk"):
                setattr(row, name, value)
                row.save()

        def update():
            chosen.update(**{name: value})

        def update_through_a_join():
            every.filter(condition).update(score=5 - F("score"))

        def delete():
            chosen.delete()

        def bulk_create():
            every.bulk_create([model(**row) for row in new], ignore_conflicts=True)

        def upsert():
            changed = list(TABLES[table])[1:]
            every.bulk_create(
                [model(**r) for r in mixed], update_conflicts=True, update_fields=changed, **target
            )

        def bulk_update():
            every.bulk_update([model(**row) for row in mixed], ["score" if name == key else name])

        def update_or_create():
            every.update_or_create(pk=mixed[0][key], defaults=mixed[0])

        condition = self._condition(chance, table, 0)
        run = chance.choice(
            [create, save, update, update_through_a_join, bulk_create, upsert, bulk_update, update_or_create]
            + [delete] * 2
        )
        given = f"{name} = {value!r} where {column} = {wanted!r}, or {condition}, {new}, {mixed}"
        return Operation(f"{run.__name__} {table}: {given}", run, table)
