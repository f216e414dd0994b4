"""How each supported type comes apart into simpler values, and goes back together.

Keys, stored values and copies all rest on this one table.
"""

import dataclasses
import re
import sys
from collections.abc import Callable, Iterable
from enum import Enum, Flag
from hashlib import blake2b
from types import MemberDescriptorType
from typing import Any

from cachelayer.core.classes import class_name, find_class

NATIVE = frozenset({str, int, float, bool, bytes, type(None)})
"""Immutable, and stored by msgpack as they are."""


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Kind:
    name: str
    split: Callable[[Any], list[Any]]
    """Returns a new list of parts, or raises `Unsupported`."""
    build: Callable[[list[Any]], Any]
    immutable: bool = False
    """Instances can be shared if their parts can."""
    scalar: bool = False
    """Instances can be shared, and their parts are plain."""
    shape: str = ""
    """Changes when stored instances no longer fit the class."""
    labels: tuple[str, ...] = ()
    """What the parts are called in an error's path. An empty label marks a dict of attributes."""
    hidden_bytes: int = 0
    """What an instance holds beside its parts."""


class Unsupported(Exception):
    """Raised inside a walk. Each level on the way out adds its step to the path."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path: list[str] = []

    @classmethod
    def type_of(cls, value: object) -> "Unsupported":
        return cls(f"has type {type(value).__module__}.{type(value).__qualname__}".replace("builtins.", ""))


_by_type: dict[type, Kind] = {}
_by_name: dict[str, Kind] = {}


def add_kind(cls: type | None, kind: Kind) -> None:
    _by_name[kind.name] = kind
    if cls:
        _by_type[cls] = kind


def kind_of(cls: type) -> Kind | None:
    kind = _by_type.get(cls)
    if kind is None and (kind := _derive(cls)):
        _by_type[cls] = kind
    return kind


def kind_named(name: str) -> Kind | None:
    if name in _by_name:
        return _by_name[name]
    cls = find_class(name)
    return kind_of(cls) if cls else None


def _derive(cls: Any) -> Kind | None:
    if issubclass(cls, Flag):
        return Kind(
            class_name(cls), lambda v: [v.value], lambda p: cls(p[0]), scalar=True, shape=_members(cls)
        )
    if issubclass(cls, Enum):
        return Kind(
            class_name(cls), lambda v: [v._name_], lambda p: cls[p[0]], scalar=True, shape=_members(cls)
        )
    if issubclass(cls, tuple) and hasattr(cls, "_fields"):
        return _named_tuple(cls)
    pydantic = sys.modules.get("pydantic.main")
    if pydantic and issubclass(cls, pydantic.BaseModel):
        return _model(cls, pydantic.BaseModel)
    if cls.__module__ == "pydantic.networks" and cls.__name__.endswith(("Url", "Dsn")):
        return Kind(class_name(cls), lambda v: [str(v)], lambda p: cls(p[0]), scalar=True)
    if dataclasses.is_dataclass(cls):
        return _dataclass(cls)
    return None


def _members(cls: type[Enum]) -> str:
    return _shape(f"{name} {member.value!r}" for name, member in cls.__members__.items())


def _shape(fields: Iterable[str]) -> str:
    # Addresses, module paths and the order of a union's members can differ between processes.
    words = [sorted(set(re.findall(r"\w+(?![\w.])", re.sub(r"0x\w+", "", field)))) for field in fields]
    return blake2b(str(words).encode(), digest_size=6).hexdigest()


def _named_tuple(cls: Any) -> Kind:
    def split(value: Any) -> list[Any]:
        if getattr(value, "__dict__", None):
            raise Unsupported("is a named tuple with attributes beside its fields")
        return list(value)

    types = getattr(cls, "__annotations__", {})
    shape = _shape(f"{name} {types.get(name)}" for name in cls._fields)
    labels = tuple(f".{name}" for name in cls._fields)
    return Kind(class_name(cls), split, cls._make, immutable=True, shape=shape, labels=labels)


def _dataclass(cls: Any) -> Kind | None:
    """The parts are the instance's own state, so neither `__init__` nor `__post_init__` runs again."""
    new, assign = object.__new__, object.__setattr__
    try:
        has_dict = hasattr(new(cls), "__dict__")
    except TypeError:  # It extends a built-in type, whose state is out of reach.
        return None
    members = [member for base in cls.__mro__ for member in vars(base).values()]
    slots = [member for member in members if isinstance(member, MemberDescriptorType)]

    def split(value: Any) -> list[Any]:
        try:
            parts = [slot.__get__(value) for slot in slots]
        except AttributeError as error:
            raise Unsupported(f"has an unset field: {error}") from None
        if has_dict:  # Box[int](1) leaves a note of its type argument, which is no part of its value.
            parts.append({name: part for name, part in value.__dict__.items() if name != "__orig_class__"})
        return parts

    def build(parts: list[Any]) -> Any:
        value = new(cls)
        if has_dict:
            assign(value, "__dict__", parts.pop())
        if slots:
            for slot, part in zip(slots, parts, strict=True):
                slot.__set__(value, part)
        return value

    labels = [f".{slot.__name__}" for slot in slots]
    return Kind(
        class_name(cls),
        split if slots or not has_dict or hasattr(cls, "__parameters__") else lambda value: [value.__dict__],
        build,
        immutable=cls.__dataclass_params__.frozen and not lazy_attributes(cls),
        shape=_shape(f"{field.name} {field.type}" for field in dataclasses.fields(cls)),
        labels=(*labels, "") if has_dict else tuple(labels),
    )


def lazy_attributes(cls: type) -> set[str]:
    """The names of a class's cached properties."""
    members = (item for base in cls.__mro__ for item in vars(base).items())
    return {name for name, member in members if type(member).__name__ == "cached_property"}


def _model(cls: Any, base: type) -> Kind:
    """A pydantic model is rebuilt from its state, so validators don't run twice."""
    names = ("__dict__", "__pydantic_fields_set__", "__pydantic_extra__", "__pydantic_private__")
    set_values, set_given, set_extra, set_private = (vars(base)[name].__set__ for name in names)

    def split(model: Any) -> list[Any]:
        values, given = model.__dict__, model.__pydantic_fields_set__
        given = None if given == values.keys() else sorted(given)
        return [values, given, model.__pydantic_extra__, model.__pydantic_private__]

    def build(parts: list[Any]) -> Any:
        values, given, extra, private = parts
        model = object.__new__(cls)
        set_values(model, values)
        set_given(model, set(values if given is None else given))
        set_extra(model, extra)
        set_private(model, private)
        return model

    fields = [f"{name} {field.annotation}" for name, field in cls.model_fields.items()]
    shape = _shape([*fields, *cls.__private_attributes__])
    return Kind(
        class_name(cls),
        split,
        build,
        shape=shape,
        labels=("", ".model_fields_set", "", ""),
        hidden_bytes=sys.getsizeof(set(fields)),
    )
