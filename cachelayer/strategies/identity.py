"""What makes a function the same function, across processes and releases.

Its *name* says which entries an invalidation reaches. Its *fingerprint* says which values it may read:
the code without line numbers, and the constants that a closure captured.
"""

import dis
import inspect
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

from cachelayer.core.classes import module_name
from cachelayer.core.copying import is_immutable
from cachelayer.core.keys import UNKEYABLE, freeze
from cachelayer.errors import ConfigError

_CURE = "Give each a name of its own: cached(..., name='...')."


@dataclass(frozen=True)
class Identity:
    name: str
    fingerprint: Hashable
    captured: dict[str, object]
    """What the function holds that can't be told apart by content."""

    def check_same(self, earlier: dict[str, object]) -> None:
        """Refuse a second closure that would read the first one's entries."""
        for variable, value in self.captured.items():
            if earlier.get(variable) is not value:
                raise ConfigError(
                    f"two functions are called {self.name}, and differ only in the object that "
                    f"they captured as {variable.split()[1]!r}. {_CURE}"
                )


def identify(function: Callable[..., Any], name: str | None) -> Identity:
    if name is not None and not (isinstance(name, str) and name):
        raise ConfigError("name must be a string that isn't empty")
    layers = list(_layers(function))
    codes = [_code(layer.__code__) for layer in layers if hasattr(layer, "__code__")]
    if name is not None:
        return Identity(name, tuple(codes), {})
    if not hasattr(function, "__qualname__"):
        raise ConfigError(f"a {type(function).__name__} object has no name. {_CURE}")
    name = f"{module_name(function.__module__ or 'builtins')}.{function.__qualname__}"
    constants, captured = [], {}
    for depth, layer in enumerate(layers):
        if inspect.ismethod(layer) or (inspect.isbuiltin(layer) and not inspect.ismodule(layer.__self__)):
            try:
                constants.append(freeze(layer.__self__))
            except UNKEYABLE:
                raise ConfigError(f"{name} is bound to an object without __cache_key__. {_CURE}") from None
        for variable, value in _closure(layer):
            if any(value is other for other in layers):
                continue
            if isinstance(value, type) or is_immutable(value):
                constants.append((variable, freeze(value)))
            else:
                captured[f"{depth} {variable}"] = value
    return Identity(name, (*codes, *constants), captured)


def fingerprint_of(option: object) -> object:
    """What can be compared of a `key` or `tags` option."""
    if isinstance(option, FunctionType):
        return _code(option.__code__)
    return None if callable(option) else option


def _layers(function: Any) -> Iterator[Any]:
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


def _closure(function: Any) -> Iterator[tuple[str, object]]:
    """A variable that is unset, or that the function assigns, has no fixed value: its cell stands for it."""
    if not getattr(function, "__closure__", None):
        return
    assigned = {op.argval for op in dis.get_instructions(function.__code__) if op.opname == "STORE_DEREF"}
    for variable, cell in zip(function.__code__.co_freevars, function.__closure__, strict=True):
        if variable not in (function.__name__, "__class__"):
            try:
                yield variable, cell if variable in assigned else cell.cell_contents
            except ValueError:
                yield variable, cell
