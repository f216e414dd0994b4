"""Every use of the private API of Django's ORM, but for its list of commit hooks."""

from collections.abc import Callable, Iterable
from typing import Any

from django.db.backends.utils import CursorWrapper
from django.db.models import Model, QuerySet


def wrap_statements(wrap: Callable[[Any, bool], Any]) -> None:
    """These run beneath the app's own execute wrappers, so they see the SQL that is really sent."""
    wrapper: Any = CursorWrapper
    wrapper._execute, wrapper._executemany = wrap(wrapper._execute, False), wrap(wrapper._executemany, True)


def is_of_test_case(atomic: Any) -> bool:
    return bool(getattr(atomic, "_from_testcase", False))


def fetched_rows(queryset: QuerySet[Any]) -> list[Any] | None:
    return queryset._result_cache


def loaded_relations(row: Model) -> Iterable[object]:
    """Related rows, prefetched querysets, and whatever else the app has put on the row."""
    return (*row._state.fields_cache.values(), *vars(row).values())


def absent_relations(row: Model) -> list[str]:
    """The reverse one-to-one relations that were looked for, and had no row."""
    absent = {name for name, related in row._state.fields_cache.items() if related is None}
    return sorted(
        each.name for each in row._meta.related_objects if each.one_to_one and each.cache_name in absent
    )
