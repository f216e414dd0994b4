"""A digest of a function's code and of everything that the function carries with it.

One walk covers captured variables, defaults, attributes, wrapped functions, partials and bound objects, at
any depth. What can change counts as it was when this process first saw it. Globals are left to the release.
"""

import dis
import functools
import inspect
import operator
import re
import sys
import weakref
from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import tzinfo
from itertools import pairwise
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FunctionType,
    GenericAlias,
    MappingProxyType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    UnionType,
    WrapperDescriptorType,
)
from typing import Any

import msgpack

from cachelayer.serialization.classes import module_name
from cachelayer.serialization.copying import is_immutable
from cachelayer.serialization.django_keys import django_key
from cachelayer.serialization.keys import PLAIN, UNKEYABLE, digest, freeze
from cachelayer.serialization.types import handler_for
from cachelayer.strategies.methods import EXTRAS_OF_A_CALL, BoundMethod

_GAINED = EXTRAS_OF_A_CALL | {
    "invalidate_all",
    "stats",
    "cache_clear",
    "cache_info",
    "cache_parameters",
    "__wrapped__",
}
"""The attributes that a function has only once it is cached."""
_GETTERS = operator.attrgetter, operator.itemgetter, operator.methodcaller
_DECLARE_PARAMETERS = "fastapi", "pydantic", "typer"
"""Their defaults, such as `Query(1)`, are made anew with each function, and stand for the value inside."""
_PLAIN_LIBRARIES = "abc", "argparse", "builtins", "collections", "string", "types", "typing"
"""Their classes add no state but what the app gave them."""
_UNSET = object()


@dataclass
class Snapshot:
    """An object that can change, so that an equal one may not stay equal. Held weakly where possible."""

    get: Callable[[], object]
    content: Hashable


_snapshots: weakref.WeakValueDictionary[tuple[int, object], Snapshot] = weakref.WeakValueDictionary()
"""By the object's id and the function's name, so that a function decorated again keeps its fingerprint."""


class Walk:
    def __init__(self, *, reads_mutable: bool = True) -> None:
        self.mutable: list[tuple[str, Snapshot]] = []
        """With the name under which each was found."""
        self.constants: list[tuple[str, CellType, object]] = []
        """Captured variables, which could be assigned later."""
        self._reads_mutable = reads_mutable
        self._is_inside_mutable = False
        self._seen: dict[int, tuple[object, Hashable]] = {}
        self._names_in_code: set[str] = set()
        self._attributes: list[tuple[int, str, object]] = []
        self._subject: object = None
        self._keyed: Iterable[str] = ()

    def fingerprint(self, function: object, subject: object = None, keyed: Iterable[str] = ()) -> Hashable:
        """`subject` is the innermost function, which has a name already. `keyed` are its keyed parameters."""
        self._subject, self._keyed = subject.__func__ if type(subject) is MethodType else subject, keyed
        parts = [self._describe(function, "function")]
        # Libraries leave all sorts of attributes on functions. Only those that some code names can matter.
        while named := [each for each in self._attributes if each[1] in self._names_in_code]:
            self._attributes = [each for each in self._attributes if each[1] not in self._names_in_code]
            parts += [(owner, name, self._describe(value, name)) for owner, name, value in named]
        return digest(tuple(parts))

    def take_by_key(self, value: object) -> None:
        """Count an object as an argument would count, if it can be one."""
        with suppress(*UNKEYABLE):
            self._seen[id(value)] = value, freeze(value)

    def _describe(self, value: object, place: str) -> Hashable:
        if type(value) in PLAIN:
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value, ("cycle", len(self._seen))
            self._seen[id(value)] = value, ("digest", digest(self._describe_new(value, place)))
        return self._seen[id(value)][1]

    def _describe_new(self, value: Any, place: str) -> Hashable:
        cls = type(value)  # Not isinstance, which would wake a lazy object.
        if cls is FunctionType:
            self._note_attributes(value)
            return self._function(value)
        if issubclass(cls, ModuleType):
            return "module", module_name(value.__name__)
        if issubclass(cls, type) and _is_compiled(value):
            return "class", value.__module__, value.__qualname__
        if _is_constant(value):
            with suppress(*UNKEYABLE):
                return freeze(value)
        parts = _fixed_parts(value)
        if parts is None:
            return self._mutable(value, place)
        if callable(value):
            self._note_attributes(value)
        return self._all(cls, parts, place)

    def _note_attributes(self, function: object) -> None:
        attributes = _instance_dict(function)
        own = sorted(name for name in attributes if not name.startswith("__") and name not in _GAINED)
        self._attributes += [(len(self._seen), name, attributes[name]) for name in own]

    def _all(self, cls: type, parts: Iterable[object], place: str) -> Hashable:
        described = [self._describe(part, place) for part in parts]
        if issubclass(cls, set | frozenset):
            described.sort(key=digest)
        return module_name(cls.__module__), cls.__qualname__, *described

    def _mutable(self, value: object, place: str) -> Hashable:
        if not self._reads_mutable:
            return self._all(type(value), (), place)
        if self._is_inside_mutable:
            return self._content(value, place)
        key = id(value), getattr(self._subject, "__qualname__", None)
        snapshot = _snapshots.get(key)
        if snapshot is None or snapshot.get() is not value:
            inside = Walk()
            inside._is_inside_mutable, inside._names_in_code = True, set(self._names_in_code)
            try:
                content = inside.fingerprint(value)
            except RecursionError:
                content = self._all(type(value), (), place)
            snapshot = _snapshots[key] = Snapshot(_reference(value), content)
        self.mutable.append((place, snapshot))
        return snapshot.content

    def _content(self, value: object, place: str) -> Hashable:
        cls = type(value)
        if cls in (list, dict):

            def other(part: object) -> msgpack.ExtType:
                return msgpack.ExtType(0, digest(self._describe(part, place)))

            with suppress(ValueError, OverflowError):  # Quick for large tables, but it can't take a cycle.
                return digest(msgpack.packb(value, strict_types=True, default=other))
        elif hasattr(cls, "__cache_key__") or (django_key(cls) and hasattr(cls, "_meta")):  # Or a row.
            with suppress(Exception):  # The object may be half built.
                return freeze(value)
        return self._all(cls, current_parts(value), place)

    def _function(self, function: FunctionType) -> Hashable:
        code, module = function.__code__, function.__globals__.get("__name__", "")
        wrapped = vars(function).get("__wrapped__")
        if wrapped is not None and (module.startswith("cachelayer.") or "_cl_miss" in function.__globals__):
            return "cached", self._describe(wrapped, "function")
        self._names_in_code.update(_names(code))
        return (
            None if function is self._subject else (module_name(module), code.co_qualname),
            _code(code),
            self._describe(wrapped, "function"),
            tuple(self._defaults(function)),
            tuple(self._closure(function)),
        )

    def _defaults(self, function: FunctionType) -> Iterator[Hashable]:
        code = function.__code__
        last_first = reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ())
        for name, default in [*zip(*last_first, strict=False), *(function.__kwdefaults__ or {}).items()]:
            if function is self._subject:
                with suppress(*UNKEYABLE):
                    frozen = freeze(default)
                    yield name, None if name in self._keyed else frozen
                    continue
            if _package(type(default)) in _DECLARE_PARAMETERS and _has(default, "default"):
                yield name, self._all(type(default), [getattr(default, "default", None)], name)
            else:
                yield name, self._describe(default, name)

    def _closure(self, function: FunctionType) -> Iterator[Hashable]:
        code = function.__code__
        assigned, attributes_read = _use_of_variables(code) if code.co_freevars else (set(), set())
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            is_itself = function is self._subject and variable == code.co_name
            value = function if is_itself else contents(cell)
            lacks_attribute = type(value) is FunctionType and any(
                owner == variable and name not in _GAINED and not hasattr(value, name)
                for owner, name in attributes_read
            )
            if variable == "__class__" or (is_itself and not lacks_attribute):
                continue
            if value is _UNSET or variable in assigned or lacks_attribute:  # It has no fixed value.
                value = cell
            elif _is_constant(value):
                self.constants.append((variable, cell, value))
            yield variable, self._describe(value, variable)


def contents(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return _UNSET


def _is_compiled(cls: type) -> bool:
    """A C extension's class is the same in every process, even if its module doesn't expose it."""
    return any(
        type(each) is WrapperDescriptorType and each.__objclass__ is cls for each in vars(cls).values()
    )


def _is_constant(value: object) -> bool:
    """Only a type that is immutable itself is worth the look inside."""
    cls, kind = type(value), handler_for(type(value))
    is_fixed = kind.immutable or kind.scalar if kind else cls not in (list, dict)
    return issubclass(cls, type) or (is_fixed and is_immutable(value))


def _fixed_parts(value: Any) -> Iterable[object] | None:
    """What an object is made of, if that doesn't change."""
    cls = type(value)
    if issubclass(cls, functools.partial):
        return value.func, value.args, *sorted(value.keywords.items())
    if cls in (MethodType, BoundMethod, classmethod, staticmethod):
        return value.__func__, getattr(value, "__self__", None)
    if issubclass(cls, BuiltinFunctionType | MethodWrapperType):
        return value.__qualname__, value.__self__
    if cls in (MethodDescriptorType, WrapperDescriptorType):
        return value.__qualname__, value.__objclass__
    if cls in _GETTERS:
        return tuple(value.__reduce__())
    if cls is re.Pattern:
        return value.pattern, value.flags
    if issubclass(cls, tzinfo | slice | GenericAlias | UnionType) or cls.__module__ == "typing":
        return [repr(value)]
    for plain in (str, bytes, int, float):
        if issubclass(cls, plain):
            return plain.__repr__(value), *_own_state(value)
    if issubclass(cls, tuple | frozenset):
        return list(value)
    if callable(value) and _has(value, "__wrapped__"):  # A decorator that is an object. wrapt has its own.
        with suppress(AttributeError, RuntimeError):  # A proxy may have nothing behind it yet.
            return value.__wrapped__, getattr(value, "_self_wrapper", None), *_own_state(value)
    if (kind := handler_for(cls)) and kind.immutable:
        with suppress(*UNKEYABLE):
            return [cls, *(_items(part) if type(part) is dict else part for part in kind.split(value))]
    return None


def current_parts(value: Any) -> Iterable[object]:
    cls = type(value)
    if cls is CellType:
        return [contents(value)]
    if issubclass(cls, dict) or cls is MappingProxyType:
        items = _items(value) if cls is MappingProxyType else tuple(dict.items(value))
        return *items, value.default_factory if issubclass(cls, defaultdict) else None, *_own_state(value)
    for container in (list, set, deque, array):
        if issubclass(cls, container):
            return *container.__iter__(value), *_own_state(value)
    if kind := handler_for(cls):
        with suppress(*UNKEYABLE):
            return [cls, *kind.split(value)]
    return _own_state(value)


def _items(mapping: Any) -> tuple[object, ...]:
    return tuple(mapping.items())


def _own_state(value: Any) -> list[object]:
    """The attributes of one of the app's objects. A library's hold process ids, clocks and the like."""
    cls = type(value)
    if any(is_from_library(base) and _package(base) not in _PLAIN_LIBRARIES for base in cls.__mro__):
        return []
    state = _instance_dict(value)
    for base in cls.__mro__:
        for name, member in vars(base).items() if "__slots__" in vars(base) else ():
            if type(member) is MemberDescriptorType:
                with suppress(AttributeError):
                    state[name] = member.__get__(value)
    named = [(name, state[name]) for name in sorted(state, key=str) if not str(name).startswith("__")]
    return [cls, inspect.getattr_static(cls, "__call__", None) if callable(value) else None, *named]


def _instance_dict(value: object) -> dict[str, object]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _package(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def is_from_library(cls: type) -> bool:
    package = _package(cls)
    if package in sys.stdlib_module_names or package.startswith("cachelayer"):
        return True
    return bool(re.search(r"(site|dist)-packages", getattr(sys.modules.get(package), "__file__", "") or ""))


def _has(value: object, name: str) -> bool:
    """`hasattr`, without running the object's code."""
    return inspect.getattr_static(value, name, _UNSET) is not _UNSET


def _reference(value: object) -> Callable[[], object]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def _code(code: CodeType) -> Hashable:
    """Without line numbers."""
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    return code.co_code, code.co_exceptiontable, names, tuple(map(_constant, code.co_consts))


def _constant(value: Any) -> Hashable:
    if isinstance(value, CodeType):
        return _code(value)
    if isinstance(value, tuple):
        return ("tuple", *map(_constant, value))
    try:
        return freeze(value)
    except UNKEYABLE:  # Ellipsis or a slice, whose repr has no address in it.
        return ("other", repr(value))


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _names(code: CodeType) -> Iterator[str]:
    """Strings count too, for `getattr`."""
    for each in _nested(code):
        yield from (name for name in each.co_names + each.co_consts if type(name) is str)


def _use_of_variables(code: CodeType) -> tuple[set[str], set[tuple[str, str]]]:
    """The captured variables that the code assigns, and the attributes that it reads of each."""
    assigned, attributes_read = set(), set()
    for each in _nested(code):
        for this, following in pairwise(dis.get_instructions(each)):
            if this.opname == "STORE_DEREF" and this.argval in each.co_freevars:
                assigned.add(this.argval)
            elif this.opname == "LOAD_DEREF" and following.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                attributes_read.add((this.argval, following.argval))
    return assigned, attributes_read
