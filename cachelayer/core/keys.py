"""Arguments as keys.

`freeze` turns an argument into nested tuples of plain values that are equal only for the same argument:
`1`, `True` and `1.0` all differ. The local tier is keyed by that form, and the shared tier by its digest.
"""

import dataclasses
import marshal
from collections.abc import Callable, Hashable
from datetime import date
from hashlib import blake2b
from operator import attrgetter
from typing import Any
from uuid import UUID

from cachelayer.core.classes import class_name
from cachelayer.core.django_keys import django_key
from cachelayer.core.kinds import Kind, Unsupported, kind_of
from cachelayer.core.schemas import lazy_attributes
from cachelayer.errors import UncacheableArgument

Freezer = Callable[[Any], Hashable]

PLAIN = frozenset({str, int, bytes, type(None)})
"""Types whose values equal no value of another type, and so are their own frozen form."""
UNKEYABLE = (Unsupported, RecursionError)


def freeze(value: Any) -> Hashable:
    return value if type(value) in PLAIN else freezers[type(value)](value)


def freeze_argument(value: object, label: str, cure: str) -> Hashable:
    """`freeze`, with an error for the user."""
    try:
        return freeze(value)
    except Unsupported as error:
        problem = f"something in it {error.problem}" if error.path else f"it {error.problem}"
    except RecursionError:
        problem = "it contains itself, or is nested too deeply"
    raise UncacheableArgument(f"{label} can't be part of a key: {problem}. {cure}")


def digest(frozen: Hashable, size: int = 16) -> bytes:
    """The same hex digits for the same frozen value, in every process."""
    try:
        return blake2b(_pack(frozen), digest_size=size).hexdigest().encode()
    except ValueError:
        raise UncacheableArgument("an argument is nested too deeply to be part of a key") from None


def _pack(frozen: Any) -> bytes:
    """Version 2 is a closed format, and the last that doesn't depend on which objects are identical."""
    return marshal.dumps(frozen, 2)


def _freeze_parts(label: str, parts: Any) -> tuple[Hashable, ...]:
    for part in parts:
        if type(part) not in PLAIN:
            try:
                return (label, *map(freeze, parts))
            except Unsupported as error:
                error.path.append(label)
                raise
    return (label, *parts)


def _freeze_set(value: Any) -> Hashable:
    label, *members = _freeze_parts(type(value).__name__, value)
    return (label, *sorted(members, key=_pack))


def _refuse(value: object) -> Hashable:
    raise Unsupported.type_of(value)


def _own_key_freezer(cls: Any) -> Freezer:
    label = class_name(cls) + "()"

    def freeze_own_key(value: Any) -> Hashable:
        key = value.__cache_key__
        if callable(key):
            key = key()
        return (label, key) if type(key) in PLAIN else _freeze_parts(label, (key,))

    return freeze_own_key


def _dataclass_freezer(cls: type, kind: Kind) -> Freezer:
    """Keys on all the state, not just the fields: `__post_init__` may have kept more."""
    names = [field.name for field in dataclasses.fields(cls)]
    label, count = f"{kind.name}({','.join(names)})", len(names)
    accounted_for = {*names, "__orig_class__", *lazy_attributes(cls)}
    get_fields = attrgetter(*names) if count > 1 else lambda value: [getattr(value, n) for n in names]

    def freeze_dataclass(value: Any) -> Hashable:
        state = value.__dict__
        if len(state) == count and accounted_for.issuperset(state):
            return _freeze_parts(label, get_fields(value))
        more = {name: state[name] for name in sorted(state.keys() - accounted_for)}
        return _freeze_parts(label, [*get_fields(value), *([more] if more else [])])

    return freeze_dataclass


class _Freezers(dict[type, Freezer]):
    def __missing__(self, cls: type) -> Freezer:
        if issubclass(cls, type):
            freezer: Freezer = lambda value: ("class", class_name(value))  # noqa: E731
        elif hasattr(cls, "__cache_key__"):
            freezer = _own_key_freezer(cls)
        elif parts_of := django_key(cls):
            freezer = lambda value: _freeze_parts("django", parts_of(value))  # noqa: E731
        elif (kind := kind_of(cls)) is None:
            return _refuse
        elif dataclasses.is_dataclass(cls) and kind.labels == ("",):
            freezer = _dataclass_freezer(cls, kind)
        else:
            freezer = lambda value: _freeze_parts(kind.name, kind.split(value))  # noqa: E731
        self[cls] = freezer
        return freezer


freezers = _Freezers(
    {
        bool: lambda value: ("bool", value),
        float: lambda value: ("float", value.hex()),
        date: lambda value: ("date", value.toordinal()),
        UUID: lambda value: ("UUID", value.int),
        tuple: lambda value: _freeze_parts("tuple", value),
        list: lambda value: _freeze_parts("list", value),
        dict: lambda value: _freeze_parts("dict", [*value, *value.values()]),
        set: _freeze_set,
        frozenset: _freeze_set,
    }
)
