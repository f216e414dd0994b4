"""What makes a function the same function, across processes and releases.

Its *name* says which entries an invalidation reaches. Its *fingerprint* says which values it may read:
the code without line numbers, and the constants that a closure captured.
"""

import dis
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from types import CellType, CodeType, FunctionType
from typing import Any

from cachelayer.core.classes import module_name
from cachelayer.core.copying import is_immutable
from cachelayer.core.keys import UNKEYABLE, freeze
from cachelayer.errors import ConfigError

_CURE = "Give each a name of its own: cached(..., name='...')."


@dataclass
class Identity:
    name: str
    fingerprint: list[Hashable] = field(default_factory=list)
    _objects: dict[str, Callable[[], object]] = field(default_factory=dict)
    """What it captured that can't be told apart by content, held weakly where possible."""
    _constants: dict[str, tuple[CellType, object]] = field(default_factory=dict)

    def check_same(self, earlier: "Identity") -> None:
        """Refuse a second closure that would read the first one's entries."""
        others = [
            place for place, get in self._objects.items() if earlier._objects.get(place, bool)() is not get()
        ]
        rebound = [
            place
            for place, (cell, value) in earlier._constants.items()
            if cell is not self._constants[place][0] and cell.cell_contents is not value
        ]
        if places := others or rebound:
            raise ConfigError(
                f"two functions are called {self.name}, and differ only in what "
                f"they captured as {places[0].split()[1]!r}. {_CURE}"
            )

    def _add(self, function: Callable[..., Any], seen: list[object]) -> None:
        """A function that it captured counts as part of its own code."""
        layers = [layer for layer in layers_of(function) if not any(layer is other for other in seen)]
        seen += layers
        for layer in layers:
            self.fingerprint += [_code(layer.__code__)] if hasattr(layer, "__code__") else []
            module = getattr(layer, "__globals__", {}).get("__name__", "")
            if module.startswith("cachelayer."):  # Our wrapper.
                continue
            for variable, cell, value in _closure(layer):
                place = f"{len(self._objects)},{len(self._constants)} {variable}"
                if inspect.isfunction(value):
                    self.fingerprint.append((variable, value.__qualname__))
                    self._add(value, seen)
                elif isinstance(value, type) or is_immutable(value):
                    self.fingerprint.append((variable, freeze(value)))
                    self._constants[place] = cell, value
                elif not any(value is other for other in seen):
                    self._objects[place] = _reference(value)


def identify(function: Callable[..., Any], name: str | None) -> Identity:
    if name is not None:
        if not (isinstance(name, str) and name):
            raise ConfigError("name must be a string that isn't empty")
        return Identity(name, [_code(f.__code__) for f in layers_of(function) if hasattr(f, "__code__")])
    if not hasattr(function, "__qualname__"):
        raise ConfigError(f"a {type(function).__name__} object has no name. {_CURE}")
    identity = Identity(f"{module_name(function.__module__ or 'builtins')}.{function.__qualname__}")
    for layer in layers_of(function):
        if inspect.ismethod(layer) or (inspect.isbuiltin(layer) and not inspect.ismodule(layer.__self__)):
            try:
                identity.fingerprint.append(freeze(layer.__self__))
            except UNKEYABLE:
                raise ConfigError(
                    f"{identity.name} is bound to an object without __cache_key__. {_CURE}"
                ) from None
    identity._add(function, [])
    return identity


def _reference(value: object) -> Callable[[], object]:
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


def fingerprint_of(option: object) -> object:
    """What can be compared of the option `key`, `tags` or `when`."""
    if isinstance(option, FunctionType):
        return _code(option.__code__)
    return None if callable(option) else option


def layers_of(function: Any) -> Iterator[Any]:
    """The function, and those that it wraps."""
    inspect.unwrap(function)  # Raises on a cycle.
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None) or getattr(function, "func", None)


def _code(code: CodeType) -> Hashable:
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


def _closure(function: Any) -> Iterator[tuple[str, CellType, object]]:
    """A variable that is unset, or that the function assigns, has no fixed value: its cell stands for it."""
    if not getattr(function, "__closure__", None):
        return
    assigned = {op.argval for op in dis.get_instructions(function.__code__) if op.opname == "STORE_DEREF"}
    for variable, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
        if variable not in (function.__name__, "__class__"):
            try:
                yield variable, cell, cell if variable in assigned else cell.cell_contents
            except ValueError:
                yield variable, cell, cell
