"""Taking apart the objects that a function carries, for its fingerprint."""

import functools
import inspect
import operator
import re
import sys
from array import array
from collections import defaultdict, deque
from collections.abc import Iterable
from contextlib import suppress
from datetime import tzinfo
from types import (
    BuiltinFunctionType,
    CellType,
    GenericAlias,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodWrapperType,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any

from cachelayer.serialization.copying import is_immutable
from cachelayer.serialization.introspection import (
    builtin_parts,
    cell_value,
    has_attribute,
    instance_dict,
    package_of,
)
from cachelayer.serialization.keys import UNKEYABLE
from cachelayer.serialization.types import handler_for
from cachelayer.strategies.methods import BoundMethod

_GETTERS = operator.attrgetter, operator.itemgetter, operator.methodcaller
_PLAIN_LIBRARIES = "abc", "argparse", "builtins", "collections", "string", "types", "typing"
"""Their classes add no state but what the app gave them."""


def is_compiled(cls: type) -> bool:
    """A C extension's class is the same in every process, even if its module doesn't expose it."""
    return any(
        type(each) is WrapperDescriptorType and each.__objclass__ is cls for each in vars(cls).values()
    )


def is_constant(value: object) -> bool:
    """Whether this is a class, or a value that is immutable all the way down."""
    cls, handler = type(value), handler_for(type(value))
    is_fixed = handler.immutable or handler.scalar if handler else cls not in (list, dict)
    return issubclass(cls, type) or (is_fixed and is_immutable(value))


def fixed_parts(value: Any) -> Iterable[object] | None:
    """What an object is made of, or None if that can change."""
    cls = type(value)
    if issubclass(cls, functools.partial):
        return value.func, value.args, *sorted(value.keywords.items())
    if parts := builtin_parts(value):
        return parts
    if cls in (BoundMethod, classmethod, staticmethod):
        return value.__func__, getattr(value, "__self__", None)
    if issubclass(cls, BuiltinFunctionType | MethodWrapperType):
        return value.__qualname__, value.__self__
    if cls in (MethodDescriptorType, WrapperDescriptorType):
        return value.__qualname__, value.__objclass__
    if cls in _GETTERS:
        return tuple(value.__reduce__())
    if issubclass(cls, tzinfo | slice | GenericAlias | UnionType) or cls.__module__ == "typing":
        return [repr(value)]
    for plain in (str, bytes, int, float):
        if issubclass(cls, plain):
            return plain.__repr__(value), *_own_state(value)
    if issubclass(cls, tuple | frozenset):
        return list(value)
    if callable(value) and has_attribute(
        value, "__wrapped__"
    ):  # A decorator that is an object. wrapt has its own.
        with suppress(AttributeError, RuntimeError):  # A proxy may have nothing behind it yet.
            return value.__wrapped__, getattr(value, "_self_wrapper", None), *_own_state(value)
    if (handler := handler_for(cls)) and handler.immutable:
        with suppress(*UNKEYABLE):
            return [cls, *(_items(part) if type(part) is dict else part for part in handler.split(value))]
    return None


def current_parts(value: Any) -> Iterable[object]:
    """What a mutable object holds now. Empty for a library's object."""
    cls = type(value)
    if cls is CellType:
        return [cell_value(value)]
    if issubclass(cls, dict) or cls is MappingProxyType:
        items = _items(value) if cls is MappingProxyType else tuple(dict.items(value))
        return *items, value.default_factory if issubclass(cls, defaultdict) else None, *_own_state(value)
    for container in (list, set, deque, array):
        if issubclass(cls, container):
            return *container.__iter__(value), *_own_state(value)
    if handler := handler_for(cls):
        with suppress(*UNKEYABLE):
            return [cls, *handler.split(value)]
    return _own_state(value)


def _items(mapping: Any) -> tuple[object, ...]:
    return tuple(mapping.items())


def _own_state(value: Any) -> list[object]:
    """The attributes of one of the app's objects. A library's hold process ids, clocks and the like."""
    cls = type(value)
    if any(
        is_from_library(base) and package_of(base.__module__) not in _PLAIN_LIBRARIES for base in cls.__mro__
    ):
        return []
    state = instance_dict(value)
    for base in cls.__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):
                    state[name] = member.__get__(value)
    named = [(name, state[name]) for name in sorted(state, key=str) if not str(name).startswith("__")]
    return [cls, inspect.getattr_static(cls, "__call__", None) if callable(value) else None, *named]


def is_from_library(cls: type) -> bool:
    """Whether the class comes from Python or an installed package, and not from the app."""
    package = package_of(cls.__module__)
    if package in sys.stdlib_module_names or package.startswith("cachelayer"):
        return True
    return bool(re.search(r"(site|dist)-packages", getattr(sys.modules.get(package), "__file__", "") or ""))
