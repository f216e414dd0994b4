"""The parts that go into a fingerprint, for the classes whose pickled state won't do."""

import pickle
import sys
from abc import ABC
from collections.abc import Callable, Hashable
from contextlib import suppress
from contextvars import ContextVar
from datetime import date
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from gettext import NullTranslations
from secrets import token_hex
from types import CellType, CodeType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any, Generic
from uuid import UUID
from weakref import WeakKeyDictionary

from cachelayer.serialization.django_keys import unwrapped
from cachelayer.serialization.keys import digest
from cachelayer.strategies.fingerprint import Walk
from cachelayer.web.fingerprints import rows
from cachelayer.web.fingerprints.connections import is_connection
from cachelayer.web.fingerprints.context_origins import origin_of

Extractor = Callable[[Any], list[Any]]

_HEAP_TYPE, _IMMUTABLE = 1 << 9, 1 << 8
_LOCKS = {"_thread.lock", "_thread.RLock", "asyncio.locks.Lock", "asyncio.locks.Semaphore"}
_LEFT_OUT = {
    "django.forms.renderers.BaseRenderer": ("engine",),
    "django.template.engine.Engine": (
        "template_builtins",
        "template_context_processors",
        "template_libraries",
        "template_loaders",
    ),
    "rest_framework_simplejwt.tokens.Token": ("current_time", "_token_backend"),
}
"""By class, the attributes that only cache the others, and the time at which a token was checked."""
_catalogs: WeakKeyDictionary[object, tuple[int, bytes]] = WeakKeyDictionary()
_cache_tokens: WeakKeyDictionary[object, str] = WeakKeyDictionary()


def extractor_for(cls: Any) -> Extractor | None:
    """A function that gives the parts that count, or None if the pickled state will do.

    An extractor may leave out only what no page can show.
    """
    if is_connection(cls):
        return _refuse
    if cls is ContextVar:  # Its value is in the key already.
        return lambda variable: [origin_of(variable)]
    if issubclass(cls, ModuleType):
        return _module
    if cls is MappingProxyType:
        return lambda mapping: [dict(mapping)]
    if cls is FunctionType:
        return _function
    if cls is MethodType:
        return lambda method: [method.__func__, method.__self__]
    bases = [f"{base.__module__}.{base.__name__}" for base in cls.__mro__]
    if not _LOCKS.isdisjoint(bases):
        return lambda lock: []
    if bases[0] == "asyncio.locks.Event":
        return lambda event: [event.is_set()]
    if cls.__module__ == "cachelayer.cache":
        return _cache
    if bases[0] == "sqlalchemy.orm.session.sessionmaker":  # Each makes an empty subclass of its own.
        return lambda maker: [maker.class_.__bases__, _without(maker, "class_")]
    if "jinja2.environment.Environment" in bases:
        return _jinja_environment
    if "jinja2.environment.Template" in bases:
        return _jinja_template
    if left_out := next(filter(None, map(_LEFT_OUT.get, bases)), None):
        return lambda value: [_without(value, *left_out)]
    if issubclass(cls, NullTranslations):
        return _translations
    if hasattr(cls, "_setup") and hasattr(cls, "_wrapped"):  # One of Django's lazy objects.
        return lambda value: [unwrapped(value)]
    if rows.is_sqlalchemy_row(cls):
        return rows.sqlalchemy_row
    if rows.is_django_row(cls):
        return rows.django_row
    if hasattr(cls, "_queryset_class") and hasattr(cls, "get_queryset"):  # A manager.
        return lambda manager: [manager.get_queryset(), _without(manager, "creation_counter")]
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


def _without(value: object, *names: str) -> dict[str, Any]:
    return {name: each for name, each in vars(value).items() if name not in names}


def own_attributes(value: object) -> dict[str, Any]:
    """Without those that Python gives a module or a wrapper, such as `__doc__` and what `wraps` copies."""
    found = getattr(value, "__dict__", {})
    copied = getattr(found.get("__wrapped__"), "__dict__", {})
    own = {name: each for name, each in found.items() if name not in copied or copied[name] is not each}
    return {name: each for name, each in own.items() if name[:2] != "__" or name == "__wrapped__"}


def _is_imported(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of an imported module, which are the same for every request."""
    return getattr(sys.modules.get(namespace.get("__name__", "")), "__dict__", None) is namespace


def _module(module: ModuleType) -> list[Any]:
    return [module.__name__, None if _is_imported(vars(module)) else own_attributes(module)]


def _function(function: Any) -> list[Any]:
    code, namespace = function.__code__, function.__globals__
    is_ours = "_cl_miss" in namespace or str(namespace.get("__name__")).startswith("cachelayer.")
    if is_ours and hasattr(function, "__wrapped__"):
        return [function.__wrapped__]
    return [
        function.__module__,
        function.__qualname__,
        _digest_of_code(code),
        function.__defaults__,
        function.__kwdefaults__,
        own_attributes(function),
        namespace["__name__"] if _is_imported(namespace) else list(map(namespace.get, _names_in(code))),
        *(cell.cell_contents for cell in function.__closure__ or ()),
    ]


@lru_cache(1000)
def _digest_of_code(code: CodeType) -> Hashable:
    empty_cells = tuple(CellType() for _ in code.co_freevars)
    return Walk(reads_mutable=False).fingerprint(FunctionType(code, {}, closure=empty_cells))


def _names_in(code: CodeType) -> list[str]:
    nested = [each for each in code.co_consts if isinstance(each, CodeType)]
    return [*code.co_names, *(name for each in nested for name in _names_in(each))]


def _cache(cache: Any) -> list[Any]:
    """A tenant may have its own namespace, its own server, or its own cache in this process's memory."""
    settings = cache._engine.settings
    if settings.address.scheme == "memory":
        return [_cache_tokens.setdefault(cache._engine, token_hex())]
    return [str(settings.address), settings.namespace]


def _jinja_environment(environment: Any) -> list[Any]:
    found = _without(environment, "cache", "bytecode_cache")
    defaults = sys.modules["jinja2.defaults"]
    for name, usual in (("filters", defaults.DEFAULT_FILTERS), ("tests", defaults.DEFAULT_TESTS)):
        found[name] = {key: each for key, each in found[name].items() if usual.get(key) is not each}
    return [" ".join(found), *found.values()]


def _jinja_template(template: Any) -> list[Any]:
    functions = template.root_render_func, *template.blocks.values()
    derived = "root_render_func", "blocks", "_module", "_uptodate", "_debug_info"
    return [_without(template, *derived), *(_digest_of_code(each.__code__) for each in functions)]


def _translations(translations: Any) -> list[Any]:
    """A catalog is large, and changes only when another is merged into it, so it is read once."""
    catalog = getattr(translations, "_catalog", None) or {}
    size = len(catalog) if isinstance(catalog, dict) else 0
    known = _catalogs.get(translations)
    if known is None or known[0] != size:
        known = _catalogs[translations] = size, digest(repr(list(catalog.items())))
    return [known[1], _without(translations, "_catalog")]


def _queryset(queryset: Any) -> list[Any]:
    """Pickling a queryset would run it."""
    query = None
    with suppress(Exception):  # A query that can match nothing has no SQL.
        query = queryset.query.sql_with_params()
    return [queryset.db, query or pickle.dumps(queryset.query), _without(queryset, "_query")]


RECORDS = {_instance, _pydantic_model}
"""The extractors that only list attributes."""
ROWS = {rows.sqlalchemy_row, rows.django_row}
