"""Rows of SQLAlchemy and Django: what counts of one, and what a view loads onto one lazily."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

_SQLALCHEMYS_OWN, _DJANGOS_OWN = {"_sa_instance_state"}, {"_state", "_django_version"}
_PERMISSIONS = "_perm_cache"
"""Where Django keeps a user's permissions, once something has asked for them."""


class Unloadable:
    """Replaces a value that couldn't be loaded. It has no fingerprint."""

    def __reduce__(self) -> str:
        raise TypeError("the value couldn't be loaded")


def is_sqlalchemy_row(cls: type) -> bool:
    return hasattr(cls, "_sa_class_manager")


def is_django_row(cls: type) -> bool:
    return hasattr(getattr(cls, "_meta", None), "concrete_fields")


def sqlalchemy_row(row: Any) -> list[Any]:
    """Its database, its attributes, and the related rows that are loaded already."""
    state, mapper = row._sa_instance_state, type(row).__mapper__
    for name in list(state.expired_attributes):  # A commit expires them.
        if name not in mapper.relationships:
            getattr(row, name)
    found = dict(vars(row))
    for name, relationship in mapper.relationships.items():
        if relationship.uselist and name in found:
            found[name] = _plain_collection(found[name])
    for name in ("__pydantic_private__", "__pydantic_extra__"):  # SQLModel keeps these in slots.
        if hasattr(type(row), name):
            found[name] = getattr(row, name, None)
    return [
        state.key and state.key[1:],
        *_database_of(state.session, mapper),
        *_attributes(found, _SQLALCHEMYS_OWN),
    ]


def django_row(row: Any) -> list[Any]:
    """Its database, its attributes, and the related rows that are loaded already."""
    return [row._state.db, *_attributes(vars(row) | row._state.fields_cache, _DJANGOS_OWN)]


def loaded_names(row: Any) -> set[str]:
    """The columns, relations and permissions that the row has loaded so far."""
    cls: Any = type(row)
    if is_sqlalchemy_row(cls):
        return vars(row).keys() & cls.__mapper__.attrs.keys()  # type: ignore[no-any-return]
    loadable = {_PERMISSIONS, *(field.attname for field in cls._meta.concrete_fields)}
    return {*(vars(row).keys() & loadable), *row._state.fields_cache}


def load(row: Any, name: str) -> object:
    """Load one of the `loaded_names` of an equal row. It may run a query."""
    try:
        if name == _PERMISSIONS:
            return sorted(row.get_all_permissions())
        return _plain_collection(getattr(row, name, None))
    except Exception:  # For example, an async session can't load lazily.
        return Unloadable()


def _plain_collection(value: Any) -> Any:
    """SQLAlchemy's collections refer to its own state, which can't be compared."""
    if hasattr(value, "_sa_adapter"):
        return next((kind(value) for kind in (dict, set) if isinstance(value, kind)), None) or list(value)
    return value


def _database_of(session: Any, mapper: Any) -> list[Any]:
    with suppress(Exception):  # The row may have no session, or the session no engine.
        bind = session.get_bind(mapper)
        url, schemas = bind.engine.url, bind.get_execution_options().get("schema_translate_map")
        return [url.host, url.port, url.database, url.username, schemas]
    return []


def _attributes(found: Mapping[str, Any], bookkeeping: set[str]) -> list[Any]:
    names = sorted(found.keys() - bookkeeping)
    return [" ".join(names), *map(found.get, names)]
