"""A digest of a function's code and of everything that the function carries with it.

One walk visits captured variables, defaults, attributes, wrapped functions, partials and bound objects, at
any depth. A mutable object counts by its content during the walk. Globals are left to the release.
"""

import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import (
    CellType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import Any

import msgpack

from cachelayer.serialization.classes import module_name
from cachelayer.serialization.django_keys import django_key
from cachelayer.serialization.introspection import UNSET, cell_value, has_attribute, instance_dict, package_of
from cachelayer.serialization.keys import PLAIN, UNKEYABLE, digest, freeze
from cachelayer.strategies.code_objects import describe_code, names_in, use_of_variables
from cachelayer.strategies.methods import EXTRAS_OF_A_CALL
from cachelayer.strategies.object_parts import current_parts, fixed_parts, is_compiled, is_constant

_GAINED = EXTRAS_OF_A_CALL | {
    "invalidate_all",
    "stats",
    "cache_clear",
    "cache_info",
    "cache_parameters",
    "__wrapped__",
}
"""The attributes that a function has only once it is cached."""
_DECLARE_PARAMETERS = "fastapi", "pydantic", "typer"
"""Their defaults, such as `Query(1)`, are made anew with each function, and stand for the value inside."""


@dataclass
class Snapshot:
    """A mutable object and its content. Equal objects may not stay equal, so its identity matters too."""

    get: Callable[[], object]
    """Gives the object, which is held weakly where possible."""
    content: Hashable


_appended_lists: weakref.WeakValueDictionary[int, Snapshot] = weakref.WeakValueDictionary()
"""The first snapshot of each list that a function only appends to, by the list's id."""


class Walk:
    """Makes one fingerprint, and notes what could change afterwards.

    Without `reads_mutable`, a mutable object counts by its type alone.
    """

    def __init__(self, *, reads_mutable: bool = True) -> None:
        self.mutable: list[tuple[str, Snapshot]] = []
        """The mutable objects, each with the name under which it was found."""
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

    @property
    def _takes_snapshots(self) -> bool:
        return self._reads_mutable and not self._is_inside_mutable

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
        if issubclass(cls, type) and is_compiled(value):
            return "class", value.__module__, value.__qualname__
        if is_constant(value):
            with suppress(*UNKEYABLE):
                return freeze(value)
        parts = fixed_parts(value)
        if parts is None:
            return self._mutable(value, place)
        if callable(value):
            self._note_attributes(value)
        return self._all(cls, parts, place)

    def _note_attributes(self, function: object) -> None:
        attributes = instance_dict(function)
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
        inside = Walk()
        inside._is_inside_mutable, inside._names_in_code = True, set(self._names_in_code)
        try:
            content = inside.fingerprint(value)
        except RecursionError:
            content = self._all(type(value), (), place)
        self.mutable.append((place, Snapshot(_reference(value), content)))
        return content

    def _appended_list(self, value: object, place: str) -> Hashable:
        """The function can't read the items, so they count as first seen and it keeps its hits."""
        if first := _appended_lists.get(id(value)):
            self.mutable.append((place, first))
            return first.content
        content = self._mutable(value, place)
        _appended_lists[id(value)] = self.mutable[-1][1]
        return content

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
        self._names_in_code.update(names_in(code))
        return (
            None if function is self._subject else (module_name(module), code.co_qualname),
            describe_code(code),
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
            if package_of(type(default).__module__) in _DECLARE_PARAMETERS and has_attribute(
                default, "default"
            ):
                yield name, self._all(type(default), [getattr(default, "default", None)], name)
            else:
                yield name, self._describe(default, name)

    def _closure(self, function: FunctionType) -> Iterator[Hashable]:
        code = function.__code__
        assigned, attributes_read, only_appended_to = use_of_variables(code)
        for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            is_itself = function is self._subject and variable == code.co_name
            value = function if is_itself else cell_value(cell)
            # The code reads an attribute of a function that will only be set after decoration.
            lacks_attribute = type(value) is FunctionType and any(
                owner == variable and name not in _GAINED and not hasattr(value, name)
                for owner, name in attributes_read
            )
            if variable == "__class__" or (is_itself and not lacks_attribute):
                continue
            if type(value) is list and variable in only_appended_to and self._takes_snapshots:
                yield variable, self._appended_list(value, variable)
                continue
            if value is UNSET or variable in assigned or lacks_attribute:  # It has no fixed value.
                value = cell
            elif is_constant(value):
                self.constants.append((variable, cell, value))
            yield variable, self._describe(value, variable)


def _reference(value: object) -> Callable[[], object]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value
