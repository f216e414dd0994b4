"""Any object that middleware may hand to a view, as part of a key."""

import pickle
from collections.abc import Collection, Hashable
from contextlib import suppress
from gettext import NullTranslations
from hashlib import blake2b
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakSet

from cachelayer.core.django_keys import unwrapped
from cachelayer.core.keys import PLAIN, freeze

_MOST_PARTS = 5000
_BUILT_IN = {*PLAIN, bool, float, list, tuple, dict}
_TOOLS = {"_thread", "jinja2.environment", "django.template.engine", "django.forms.renderers"}
"""Modules whose objects hold nothing of a request."""
_connections: WeakSet[type] = WeakSet()


def portrait(value: Any, watched: Collection[object] = ()) -> Hashable:
    """Equal only for objects that are alike. None if there is no telling.

    It may refer to those that are `watched`, since whatever it reads of them is noted.
    """
    if type(value) in PLAIN:
        return "data", value
    # Remembering what it has met makes the bytes depend on which equal parts are one object. Cycles need it.
    for remembers in (False, True):
        with suppress(Exception):
            (painter := _Painter(watched, remembers)).dump(value)
            return "object", painter.canvas.digest()
    return None


class _Canvas:
    def __init__(self) -> None:
        summary = blake2b(digest_size=16)
        self.write, self.digest = summary.update, summary.digest


class _Painter(pickle.Pickler):
    """Pickle sees all of an object's state. This gives a stand-in for what it can't or shouldn't follow."""

    def __init__(self, watched: Collection[object], remembers: bool) -> None:
        self.canvas, self._watched, self._parts = _Canvas(), watched, 0
        super().__init__(self.canvas, 5)
        self.fast = not remembers

    def persistent_id(self, value: Any) -> object:
        self._parts += 1
        if self._parts > _MOST_PARTS:
            raise OverflowError
        if type(value) in _BUILT_IN:
            return None
        return "watched" if any(value is each for each in self._watched) else _stand_in(value)


def _stand_in(value: Any) -> object:
    cls = type(value)
    if cls in (set, frozenset):
        return [freeze(value)]
    if issubclass(cls, type | ModuleType):
        return [getattr(value, "__module__", ""), getattr(value, "__qualname__", value.__name__)]
    if cls is FunctionType:
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        return [
            value.__module__,
            value.__qualname__,
            value.__code__.co_firstlineno,
            value.__defaults__,
            captured,
        ]
    if cls.__module__ in _TOOLS and cls.__name__ != "_local":
        return [cls, vars(value).get("name") if hasattr(value, "__dict__") else None]
    if issubclass(cls, NullTranslations):
        return [value.info(), getattr(value, "files", None)]
    if hasattr(cls, "_setup") and hasattr(cls, "_wrapped"):  # One of Django's lazy objects.
        return [unwrapped(value)]
    if hasattr(cls, "_get_current_object"):  # One of Flask's proxies.
        return [value._get_current_object()]
    return _from_an_orm(cls, value) or ("connection" if _is_connection(cls, value) else None)


def _from_an_orm(cls: Any, value: Any) -> object:
    if hasattr(cls, "_sa_class_manager"):
        state, related = value._sa_instance_state, cls.__mapper__.relationships
        for name in list(state.expired_attributes):  # As after a commit.
            if name not in related:
                getattr(value, name)
        return [cls, _attributes(value, related), state.key and state.key[1:]]
    if hasattr(getattr(cls, "_meta", None), "concrete_fields"):
        return [cls, _attributes(value, ()), value._state.db]
    if hasattr(cls, "_queryset_class") and hasattr(cls, "get_queryset"):  # A manager.
        return [value.get_queryset()]
    if hasattr(cls, "_fetch_all"):  # Pickling a queryset would run it.
        with suppress(Exception):
            return [
                value.db,
                value.query.sql_with_params(),
                value._iterable_class,
                value._prefetch_related_lookups,
            ]
        return [value.db, pickle.dumps(value.query)]
    return None


def _attributes(row: object, left_out: Collection[str]) -> list[tuple[str, Any]]:
    return sorted(pair for pair in vars(row).items() if not (pair[0].startswith("_") or pair[0] in left_out))


def _is_connection(cls: type, value: object) -> bool:
    is_other = any(hasattr(cls, name) for name in ("path_params", "full_path", "get_full_path", "__next__"))
    if is_other or not any(hasattr(cls, ending) for ending in ("close", "aclose", "dispose")):
        return False
    if cls not in _connections:
        try:
            pickle.dumps(value)
            return False
        except Exception:
            _connections.add(cls)
    return True
