"""Arguments as keys.

`freeze` turns an argument into nested tuples of plain values that are equal only for the same argument:
`1`, `True` and `1.0` all differ. The local tier is keyed by that form, and the shared tier by its digest.
state.py tells why an entry's name may come from less.
"""

import dataclasses
import marshal
from collections.abc import Callable, Hashable
from datetime import date
from hashlib import blake2b
from operator import attrgetter
from typing import Any
from uuid import UUID

from cachelayer.errors import UncacheableArgument
from cachelayer.serialization.argument_state import (
    DECLARED,
    MARK_BYTES,
    WHOLE,
    either,
    is_state,
    only_whole,
    spelling,
)
from cachelayer.serialization.classes import class_name, remember
from cachelayer.serialization.django_keys import django_key
from cachelayer.serialization.schemas import lazy_attributes, slots_of
from cachelayer.serialization.types import TypeHandler, Unsupported, handler_for

Freezer = Callable[[Any], Hashable]

PLAIN = frozenset({str, int, bytes, type(None)})
"""Types whose values equal no value of another type, and so are their own frozen form."""
UNKEYABLE = (Unsupported, RecursionError)
_UNSET = ("unset",)
_FORMAT = 2
"""Of `marshal`: a closed format, and the last that doesn't depend on which objects are identical."""
_TOO_DEEP = "an argument is nested too deeply to be part of a key"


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
        if (packed := marshal.dumps(frozen, _FORMAT)).find(MARK_BYTES) >= 0:  # type: ignore[arg-type]
            packed = _pack(spelling(frozen, WHOLE))
    except (ValueError, RecursionError):
        raise UncacheableArgument(_TOO_DEEP) from None
    return blake2b(packed, digest_size=size).hexdigest().encode()


def declared(frozen: Hashable) -> Hashable:
    """What an entry's name is made from. The very same object, unless it has state."""
    try:
        has_state = type(frozen) is tuple and _pack(frozen).find(MARK_BYTES) >= 0
        return spelling(frozen, DECLARED) if has_state else frozen
    except (ValueError, RecursionError):
        raise UncacheableArgument(_TOO_DEEP) from None


def named_and_variant(frozen: Hashable, variant: bytes) -> tuple[Hashable, bytes]:
    """State tells values apart without hiding them from an invalidation."""
    named = declared(frozen)
    return named, variant if named is frozen else digest((variant, frozen), 6)


def _pack(frozen: Any) -> bytes:
    return marshal.dumps(frozen, _FORMAT)


def _freeze_parts(label: Any, parts: Any) -> tuple[Hashable, ...]:
    for part in parts:
        if type(part) not in PLAIN:
            try:
                return (label, *map(freeze, parts))
            except Unsupported as error:
                error.path.append(label)
                raise
    return (label, *parts)


def _freeze_set(value: Any) -> Hashable:
    if PLAIN.issuperset(map(type, value)):
        return (type(value).__name__, *sorted(value, key=_pack))
    label, *members = _freeze_parts(type(value).__name__, value)
    if _pack(members).find(MARK_BYTES) < 0:
        return (label, *sorted(members, key=_pack))
    return either(
        *[(label, *sorted([spelling(m, w) for m in members], key=_pack)) for w in (DECLARED, WHOLE)]
    )


def _refuse(value: object) -> Hashable:
    raise Unsupported.type_of(value)


def _label(name: str, suffix: str = "") -> Hashable:
    """What tells run-time classes apart is state: an invalidation reaches all that are called the same."""
    path, is_run_time, _ = name.partition("#")
    if not is_run_time:
        return name + suffix
    return either(f"{path}{'' if '[' in path else '#1'}{suffix}", name + suffix)


def _own_key_freezer(cls: Any) -> Freezer:
    label = _label(class_name(cls), "()")

    def freeze_own_key(value: Any) -> Hashable:
        key = value.__cache_key__
        if callable(key):
            key = key()
        return (label, key) if type(key) in PLAIN else _freeze_parts(label, (key,))

    return freeze_own_key


def _freeze_inside(value: object) -> Hashable:
    try:
        return value if type(value) in PLAIN else freezers[type(value)](value)
    except Unsupported as error:
        error.path.append("attribute")
        raise


def _as_new(default: object, factory: object) -> Hashable:
    """State is declared as it would be in a new object, if that is the same every time."""
    try:
        return freeze(factory() if factory in (list, dict, set) else default)
    except UNKEYABLE:
        return None


def _with_state(frozen: tuple[Hashable, ...], places: list[tuple[int, Hashable]]) -> tuple[Hashable, ...]:
    """Mark the parts that are state. `places` has each one's index, and what it is in a new object."""
    for index, new in places:
        if frozen[index] != new:
            frozen = (*frozen[:index], either(new, frozen[index]), *frozen[index + 1 :])
    return frozen


def _freeze_field(value: object, name: str, required: set[str]) -> Hashable:
    if (part := getattr(value, name, _UNSET)) is not _UNSET:
        return _freeze_inside(part)
    if name in required:
        raise Unsupported(f"has an unset field, {name!r}")
    return _UNSET


def _freeze_rest(attributes: dict[str, Any], accounted_for: set[str]) -> tuple[Hashable, ...]:
    more = {name: attributes[name] for name in sorted(attributes.keys() - accounted_for)}
    return (only_whole(_freeze_inside(more)),) if more else ()


def _freeze_attributes(value: object, fields: set[str], skipped: set[str]) -> Hashable:
    """An object's `__dict__`, frozen as any dict is."""
    state = {name: _freeze_inside(part) for name, part in value.__dict__.items() if name not in skipped}
    names = [name if name in fields else only_whole(name) for name in state]
    parts = [part if name in fields else only_whole(part) for name, part in state.items()]
    return ("dict", *names, *parts)


def _dataclass_freezer(cls: type, kind: TypeHandler) -> Freezer:
    fields = dataclasses.fields(cls)
    names, count = [field.name for field in fields], len(fields)
    as_new = {f.name: _as_new(f.default, f.default_factory) for f in fields if is_state(cls, f)}
    skipped = {"__orig_class__", *lazy_attributes(cls)}.difference(names)
    required = set(names).difference(as_new)
    if kind.labels != ("",):
        return _slots_freezer(cls, kind, required, as_new, skipped)
    label, accounted_for = _label(kind.name, f"({','.join(names)})"), {*names, *skipped}
    places = [(names.index(name) + 1, new) for name, new in as_new.items()]
    get_fields = attrgetter(*names) if count > 1 else lambda value: [getattr(value, n) for n in names]

    def freeze_dataclass(value: Any) -> Hashable:
        state = value.__dict__
        try:
            frozen = _freeze_parts(label, get_fields(value))
        except AttributeError:
            frozen = (label, *[_freeze_field(value, name, required) for name in names])
        if places:
            frozen = _with_state(frozen, places)
        if len(state) == count and accounted_for.issuperset(state):
            return frozen
        return frozen + _freeze_rest(state, accounted_for)

    return freeze_dataclass


def _slots_freezer(
    cls: type, kind: TypeHandler, required: set[str], as_new: dict[str, Hashable], skipped: set[str]
) -> Freezer:
    label, slots, has_dict = _label(kind.name), slots_of(cls), "" in kind.labels
    if not has_dict and required.issuperset(slot.__name__ for slot in slots):
        return lambda value: _freeze_parts(label, kind.split(value))
    # A slot that is no field is state too.
    places = [(i, as_new.get(s.__name__)) for i, s in enumerate(slots, 1) if s.__name__ not in required]

    def freeze_slots(value: Any) -> Hashable:
        try:
            frozen = _freeze_parts(label, [slot.__get__(value) for slot in slots])
        except AttributeError:
            frozen = (label, *[_freeze_field(value, slot.__name__, required) for slot in slots])
        frozen = _with_state(frozen, places)
        return (*frozen, _freeze_attributes(value, required, skipped)) if has_dict else frozen

    return freeze_slots


def _model_freezer(cls: Any, kind: TypeHandler) -> Freezer:
    label, fields, skipped = _label(kind.name), set(cls.model_fields), lazy_attributes(cls)
    count, split = len(fields), kind.split
    defaults = {
        name: _as_new(private.default, private.default_factory)
        for name, private in cls.__private_attributes__.items()
        if private.default_factory or type(private.default).__name__ != "PydanticUndefinedType"
    }
    private_as_new = ("dict", *defaults, *defaults.values()) if cls.__private_attributes__ else None

    places: list[tuple[int, Hashable]] = [(4, private_as_new)]

    def freeze_model(model: Any) -> Hashable:
        parts = split(model)
        if len(parts[0]) == count:
            frozen = _freeze_parts(label, parts)
        else:
            if model.__pydantic_fields_set__ == parts[0].keys() & fields:
                parts[1] = None
            frozen = label, _freeze_attributes(model, fields, skipped), *map(_freeze_inside, parts[1:])
        return frozen if frozen[4] == private_as_new else _with_state(frozen, places)

    return freeze_model


def _tuple_freezer(cls: type, kind: TypeHandler) -> Freezer:
    label, skipped = _label(kind.name), lazy_attributes(cls)
    if not cls.__dictoffset__:
        return lambda value: _freeze_parts(label, value)
    return lambda value: _freeze_parts(label, value) + _freeze_rest(value.__dict__, skipped)


def _plain_freezer(cls: type, kind: TypeHandler) -> Freezer:
    label = _label(kind.name)
    return lambda value: _freeze_parts(label, kind.split(value))


_BY_FORM = {"dataclass": _dataclass_freezer, "model": _model_freezer, "tuple": _tuple_freezer}


class _Freezers(dict[type, Freezer]):
    def __missing__(self, cls: type) -> Freezer:
        if issubclass(cls, type):
            freezer: Freezer = lambda value: ("class", _label(class_name(value)))  # noqa: E731
        elif hasattr(cls, "__cache_key__"):
            freezer = _own_key_freezer(cls)
        elif parts_of := django_key(cls):
            freezer = lambda value: _freeze_parts("django", parts_of(value))  # noqa: E731
        elif (kind := handler_for(cls)) is None:
            return _refuse
        else:
            freezer = _BY_FORM.get(kind.schema.form if kind.schema else "", _plain_freezer)(cls, kind)
        remember(self, cls, freezer)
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
