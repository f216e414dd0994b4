"""Any object that middleware may hand to a view, as part of a key."""

import pickle
from collections.abc import Hashable
from contextlib import suppress
from typing import Any
from weakref import WeakSet

from cachelayer.core.classes import class_name
from cachelayer.core.django_keys import unwrapped
from cachelayer.core.keys import PLAIN, UNKEYABLE, freeze

_LARGEST = 2**16
_connections: WeakSet[type] = WeakSet()


class _Small(bytearray):
    def write(self, data: bytes) -> None:
        if len(self) + len(data) > _LARGEST:
            raise OverflowError
        self.extend(data)


def portrait(value: Any) -> Hashable:
    """Equal only for objects that are alike. None if there is no telling."""
    try:
        return _portrait(value)
    except RecursionError:
        return None


def _portrait(value: Any) -> Hashable:
    if type(value) in PLAIN:
        return "data", value
    if type(value) in (list, tuple, dict):
        parts = [*map(_portrait, value.items() if isinstance(value, dict) else value)]
        return None if None in parts else (type(value).__name__, *parts)
    cls = type(value)
    if hasattr(cls, "_setup") and hasattr(cls, "_wrapped"):  # One of Django's lazy objects.
        return _portrait(unwrapped(value))
    if hasattr(cls, "_get_current_object"):  # One of Flask's proxies.
        return _portrait(value._get_current_object())
    if (columns := _columns(cls, value)) is not None:
        return (row := portrait(columns)) and (class_name(cls), row)
    if hasattr(cls, "_fetch_all"):  # Pickling a Django queryset would run it.
        value = value.query
    with suppress(*UNKEYABLE):
        return "data", freeze(value)
    if cls not in _connections:
        with suppress(Exception):
            pickle.dump(value, pickled := _Small())
            return "object", bytes(pickled)
    if hasattr(cls, "get_id"):  # A user of Flask-Login.
        return class_name(cls), portrait(value.get_id()), portrait(vars(value))
    if any(hasattr(cls, ending) for ending in ("close", "aclose", "dispose")):
        _connections.add(cls)
        return ("connection",)
    return None


def _columns(cls: Any, value: Any) -> list[Any] | None:
    """What an ORM's object has loaded of its row."""
    if hasattr(cls, "_sa_class_manager"):
        names, key = cls.__mapper__.column_attrs.keys(), value._sa_instance_state.key
        return [key and key[1:], *map(vars(value).get, names)]
    if hasattr(getattr(cls, "_meta", None), "concrete_fields"):
        return [value._state.db, *(vars(value).get(field.attname) for field in cls._meta.concrete_fields)]
    return None
