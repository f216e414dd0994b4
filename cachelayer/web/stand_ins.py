"""What counts of the objects whose pickled state would say too much, too little or nothing."""

import marshal
import pickle
from abc import ABC
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from contextvars import ContextVar
from datetime import date
from decimal import Decimal
from enum import Enum
from gettext import NullTranslations
from types import FunctionType, MappingProxyType, ModuleType, SimpleNamespace
from typing import Any, Generic
from uuid import UUID

from cachelayer.serialization.django_keys import unwrapped
from cachelayer.web.connections import is_connection

StandIn = Callable[[Any], list[Any]]

_HEAP_TYPE, _IMMUTABLE = 1 << 9, 1 << 8
_TOOLS = {"_thread", "asyncio.locks", "django.forms.renderers"}
"""Modules whose objects hold nothing that a page could show."""


def stand_in_for(cls: Any) -> StandIn | None:
    """A function that gives the parts that count, or None if the pickled state will do."""
    module = cls.__module__
    if is_connection(cls):
        return _refuse
    if issubclass(cls, ModuleType | ContextVar):  # A variable's value counts by itself.
        return lambda value: [value.name if cls is ContextVar else value.__name__]
    if cls is MappingProxyType:
        return lambda mapping: [dict(mapping)]
    if cls is FunctionType:
        return _function
    if module in _TOOLS and cls.__name__ != "_local":
        return lambda value: []
    if module == "cachelayer.cache":
        return lambda cache: [cache._engine.settings.namespace]
    if module in ("jinja2.environment", "django.template.engine"):
        return _templates
    if any(base.__module__ == "rest_framework_simplejwt.tokens" for base in cls.__mro__):
        return lambda token: [token.payload]  # It also keeps the time at which it was checked.
    if issubclass(cls, NullTranslations):
        return lambda value: [value.info(), getattr(value, "files", None)]
    if hasattr(cls, "_setup") and hasattr(cls, "_wrapped"):  # One of Django's lazy objects.
        return lambda value: [unwrapped(value)]
    if hasattr(cls, "_sa_class_manager"):
        return _sqlalchemy_row
    if hasattr(getattr(cls, "_meta", None), "concrete_fields"):
        return lambda row: [row._state.db, *_attributes(vars(row) | row._state.fields_cache, ())]
    if hasattr(cls, "_queryset_class") and hasattr(cls, "get_queryset"):  # A manager.
        return lambda manager: [manager.get_queryset()]
    if hasattr(cls, "_fetch_all"):
        return _queryset
    # The rest only save the time that pickling takes.
    if hasattr(cls, "__pydantic_fields_set__"):
        return _pydantic_model
    if cls in (UUID, Decimal, date):
        return lambda value: [str(value)]
    if issubclass(cls, Enum):
        return lambda member: [member._name_, member._value_ if member._name_ is None else None]
    return _instance if _has_only_attributes(cls) else None


def _has_only_attributes(cls: Any) -> bool:
    special = {"__slots__", "__reduce__", "__reduce_ex__", "__getstate__", "__new__"}
    own_bases = [base for base in cls.__mro__ if base not in (object, SimpleNamespace, ABC, Generic)]
    is_written_in_python = all(
        base.__flags__ & _HEAP_TYPE and not base.__flags__ & _IMMUTABLE for base in own_bases
    )
    return bool(cls.__dictoffset__ and is_written_in_python) and not any(
        special & vars(base).keys() for base in own_bases
    )


def _instance(value: object) -> list[Any]:
    found = vars(value)
    return [" ".join(found), *found.values()]


def _pydantic_model(model: Any) -> list[Any]:
    return [
        *_instance(model),
        model.__pydantic_extra__,
        model.__pydantic_private__,
        *sorted(model.__pydantic_fields_set__),
    ]


def _refuse(connection: object) -> list[Any]:
    raise TypeError("a connection can't be compared")


def _function(function: Any) -> list[Any]:
    if hasattr(function, "invalidate_all") and hasattr(function, "__wrapped__"):  # A cached one.
        return [function.__wrapped__]
    return [
        function.__module__,
        function.__qualname__,
        function.__code__.co_firstlineno,
        function.__defaults__,
        function.__kwdefaults__,
        *(cell.cell_contents for cell in function.__closure__ or ()),
    ]


def _templates(value: Any) -> list[Any]:
    """An engine or a template, by where its source comes from. A tenant may have its own."""
    found = vars(value)
    constants = {name: each for name, each in found.get("globals", {}).items() if type(each) in (str, int)}
    has_no_file = "root_render_func" in found and value.name is None
    code = marshal.dumps(value.root_render_func.__code__, 2) if has_no_file else None
    return [code, constants, *map(found.get, ("name", "environment", "loader", "dirs"))]


def _sqlalchemy_row(row: Any) -> list[Any]:
    """Its columns, its public attributes, and the related rows that are loaded already."""
    state, mapper = row._sa_instance_state, type(row).__mapper__
    for name in list(state.expired_attributes):  # As after a commit.
        if name not in mapper.relationships:
            getattr(row, name)
    found = dict(vars(row))
    for name, relationship in mapper.relationships.items():
        if relationship.uselist and name in found:
            kind = dict if isinstance(found[name], dict) else set if isinstance(found[name], set) else list
            found[name] = kind(found[name])
    return [state.key and state.key[1:], *_attributes(found, mapper.attrs)]


def _attributes(found: Mapping[str, Any], mapped: Collection[str]) -> list[Any]:
    names = sorted(name for name in found if not name.startswith("_") or name in mapped)
    return [" ".join(names), *map(found.get, names)]


def _queryset(value: Any) -> list[Any]:
    """Pickling it would run it."""
    with suppress(Exception):
        return [
            value.db,
            value.query.sql_with_params(),
            value._iterable_class,
            value._prefetch_related_lookups,
        ]
    return [value.db, pickle.dumps(value.query)]


RECORDS = {_instance, _pydantic_model}
"""The stand-ins that only list attributes."""
