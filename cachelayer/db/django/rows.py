"""Django's rows and querysets among a load's inputs. `cachelayer.db.inputs` says why they are read again."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from django.db import router
from django.db.models import Field, Model, QuerySet
from django.db.models.fields.files import FieldFile

from cachelayer.db.django import internals
from cachelayer.db.inputs import find_rows, in_chunks
from cachelayer.logs import log
from cachelayer.runtime.load_context import Load
from cachelayer.runtime.runtimes import Runtime

Check = Callable[[], bool]


def follow_rows(load: Load, value: object, is_tracked: Callable[[str], bool]) -> None:
    load.rows = load.rows or set()
    checks: list[Check] = []
    groups = defaultdict(list)
    for found in find_rows(value, _related):
        if (mark := (id(found), id(is_tracked.__self__))) in load.rows:  # type: ignore[attr-defined]
            continue
        load.rows.add(mark)
        if isinstance(found, QuerySet):
            if is_tracked(found.db):
                checks.append(partial(_has_same_rows, found.all(), _identities(found)))
        elif found.pk is not None:
            alias = found._state.db or router.db_for_read(type(found), instance=found)
            if is_tracked(alias):
                fields = tuple(field for field in found._meta.concrete_fields if field.attname in vars(found))
                values = found, found.pk, [vars(found)[field.attname] for field in fields]
                groups[type(found), alias, fields, tuple(internals.absent_relations(found))].append(values)
    for group, rows in groups.items():
        checks += [partial(_are_unchanged, *group, some) for some in in_chunks(rows)]
    if checks:
        load.checks[object()] = partial(_run, checks)


def _related(value: Any) -> Iterable[object] | None:
    if issubclass(type(value), Model):
        return internals.loaded_relations(value)
    return internals.fetched_rows(value) if issubclass(type(value), QuerySet) else None


async def _run(checks: list[Check], runtime: Runtime) -> bool:
    def run_all() -> bool:
        return all(check() for check in checks)

    try:
        return await sync_to_async(run_all)() if runtime.loop() else run_all()
    except Exception:
        log.debug("a row that was given to a cached function couldn't be read again", exc_info=True)
        return False


def _identities(rows: Iterable[Any]) -> list[Any]:
    """A row's own fields are checked apart, but its annotations aren't."""
    annotations = list(getattr(rows, "query").annotation_select)  # noqa: B009
    return [
        (row.pk, *(getattr(row, name, None) for name in annotations)) if isinstance(row, Model) else row
        for row in rows
    ]


def _has_same_rows(queryset: QuerySet[Any], before: list[Any]) -> bool:
    now = _identities(queryset.prefetch_related(None) if not queryset.query.combinator else queryset)
    return now == before or (not queryset.ordered and sorted(map(repr, now)) == sorted(map(repr, before)))


def _are_unchanged(
    model: type[Model],
    alias: str,
    fields: tuple["Field[Any, Any]", ...],
    absent: tuple[str, ...],
    rows: list[tuple[Model, Any, list[Any]]],
) -> bool:
    query: Any = QuerySet(model, using=alias).filter(pk__in=[key for _, key, _ in rows]).order_by()
    found = {key: values for key, *values in query.values_list("pk", *(f.attname for f in fields), *absent)}
    for _, key, values in rows:
        now = found.get(model._meta.pk.to_python(key))
        if now is None or any(each is not None for each in now[len(fields) :]):
            return False
        if not all(map(_is_same, fields, values, now)):
            return False
    return True


def _is_same(field: "Field[Any, Any]", given: Any, stored: Any) -> bool:
    """A row that was just saved still has what the app assigned, such as "7" for 7."""
    if isinstance(given, FieldFile):
        return (given.name or "") == (stored or "")
    return bool(given == stored or field.get_prep_value(given) == field.get_prep_value(stored))
