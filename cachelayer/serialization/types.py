"""How each supported type comes apart into simpler values, and goes back together.

Keys, stored values and copies all rest on this one table.
"""

import dataclasses
import sys
from collections import namedtuple
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from cachelayer.serialization.classes import class_name, definition_of, find_class, remember
from cachelayer.serialization.schemas import (
    Schema,
    first_format_fields,
    first_format_shape,
    lazy_attributes,
    schema_of,
    slots_of,
)

NATIVE = frozenset({str, int, float, bool, bytes, type(None)})
"""Immutable, and stored by msgpack as they are."""


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class TypeHandler:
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
    cls: Any = None
    """The user's class, if there is a `schema`."""
    schema: Schema | None = None
    first_shape: str = ""
    """See `first_format_shape`."""

    def fits(self, shape: str) -> bool:
        """A shape of the first format says enough only if no field's type has arguments."""
        if self.schema and shape == self.first_shape:
            return not any("[" in text or "(" in text for text in self.schema.fields.values())
        return shape == self.shape


class Unsupported(Exception):
    """Raised inside a walk. Each level on the way out adds its step to the path."""

    def __init__(self, problem: str) -> None:
        self.problem = problem
        self.path: list[str] = []

    @classmethod
    def type_of(cls, value: object) -> "Unsupported":
        return cls(f"has type {type(value).__module__}.{type(value).__qualname__}".replace("builtins.", ""))


_by_type: dict[type, TypeHandler] = {}
_added: dict[type, TypeHandler] = {}
_by_name: dict[str, TypeHandler] = {}
_by_version: dict[tuple[str, str], TypeHandler] = {}


def add_handler(cls: type | None, handler: TypeHandler) -> None:
    _by_name[handler.name] = _by_version[handler.name, handler.shape] = handler
    if cls:
        _by_type[cls] = _added[cls] = handler


def handler_for(cls: type) -> TypeHandler | None:
    handler = _by_type.get(cls)
    if handler is None and (handler := _added.get(cls) or _derive(cls)):
        remember(_by_type, cls, handler)
    return handler


def handler_named(name: str) -> TypeHandler | None:
    if name in _by_name:
        return _by_name[name]
    cls = _tuple_named(name) if name[-1] == ")" else find_class(name)
    return handler_for(cls) if cls else None


def added_handler(name: str, shape: str) -> TypeHandler | None:
    """Even one that a later `register_type` has replaced."""
    return _by_version.get((name, shape))


def _derive(cls: Any) -> TypeHandler | None:
    if cls.__module__ == "pydantic.networks" and cls.__name__.endswith(("Url", "Dsn")):
        return TypeHandler(class_name(cls), lambda v: [str(v)], lambda p: cls(p[0]), scalar=True)
    if (schema := schema_of(cls)) is None or (handler := _FORMS[schema.form](cls)) is None:
        return None
    first_shape = first_format_shape(first_format_fields(cls, schema).values())
    return dataclasses.replace(handler, shape=schema.shape, cls=cls, schema=schema, first_shape=first_shape)


def _flag(cls: Any) -> TypeHandler:
    return TypeHandler(class_name(cls), lambda v: [v.value], lambda p: cls(p[0]), scalar=True)


def _enum(cls: Any) -> TypeHandler:
    return TypeHandler(class_name(cls), lambda v: [v._name_], lambda p: cls[p[0]], scalar=True)


def _named_tuple(cls: Any) -> TypeHandler:
    def split(value: Any) -> list[Any]:
        if getattr(value, "__dict__", None):
            raise Unsupported("is a named tuple with attributes beside its fields")
        return list(value)

    name, labels = class_name(cls), tuple(f".{name}" for name in cls._fields)
    if "#" in name and definition_of(cls).is_bare_tuple and not getattr(cls, "__annotations__", None):
        name += f"({','.join(cls._fields)})"  # Enough for `_tuple_named`.
    return TypeHandler(name, split, cls._make, immutable=True, labels=labels)


def _tuple_named(name: str) -> type:
    """Any class like it will do for a bare named tuple whose own is gone, or is in another process."""
    name, _, fields = name[:-1].rpartition("(")
    path, digests, *_ = name.split("#")
    return find_class(name) or find_class(f"{path}#{digests}") or _make_tuple(path, fields)


@lru_cache(256)
def _make_tuple(path: str, fields: str) -> type:
    module, _, name = path.partition(":")
    return namedtuple(name, fields, rename=True, module=module)


def _dataclass(cls: Any) -> TypeHandler | None:
    """The parts are the instance's own state, so neither `__init__` nor `__post_init__` runs again."""
    new, assign = object.__new__, object.__setattr__
    try:
        has_dict = hasattr(new(cls), "__dict__")
    except TypeError:  # It extends a built-in type, whose state is out of reach.
        return None
    slots = slots_of(cls)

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
    return TypeHandler(
        class_name(cls),
        split if slots or not has_dict or hasattr(cls, "__parameters__") else lambda value: [value.__dict__],
        build,
        immutable=cls.__dataclass_params__.frozen and not lazy_attributes(cls),
        labels=(*labels, "") if has_dict else tuple(labels),
    )


def _model(cls: Any) -> TypeHandler:
    """A pydantic model is rebuilt from its state, so validators don't run twice."""
    base = sys.modules["pydantic.main"].BaseModel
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

    return TypeHandler(
        class_name(cls),
        split,
        build,
        labels=("", ".model_fields_set", "", ""),
        hidden_bytes=sys.getsizeof(set(cls.model_fields)),
    )


_FORMS: dict[str, Callable[[Any], TypeHandler | None]] = {
    "flag": _flag,
    "enum": _enum,
    "tuple": _named_tuple,
    "model": _model,
    "dataclass": _dataclass,
}
