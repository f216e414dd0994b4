"""Names for classes that every process agrees on, and the way back from a name, without importing.

- `module:Name` is a class that its module exposes.
- `module:Name#origin.body` was made at run time, and goes by the digests of its `Definition`.
- `module:Name#origin.body#token` can't be told from another class by those. Only this process knows it.
"""

import gc
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import TypeVar
from weakref import WeakKeyDictionary, WeakValueDictionary

from cachelayer.core.definitions import Definition, define

T = TypeVar("T")

_MAX_RUN_TIME_CLASSES = 256
_SEARCH_AGAIN_AFTER = 1.0

_definitions: WeakKeyDictionary[type, Definition] = WeakKeyDictionary()
_names: WeakKeyDictionary[type, str] = WeakKeyDictionary()
_classes: WeakValueDictionary[str, type] = WeakValueDictionary()
_not_found: dict[str, float] = {}
_borrowed: list[tuple[dict[type, object], type]] = []
"""The entries that `remember` made for run-time classes."""


def module_name(name: str) -> str:
    """The name under which other processes would import a module, even if it runs as a script here."""
    if name not in ("__main__", "__mp_main__"):
        return name
    main = sys.modules.get(name)
    if spec := getattr(main, "__spec__", None):
        return str(spec.name)
    return Path(getattr(main, "__file__", "__main__")).stem


def path_of(cls: type) -> str:
    return f"{module_name(cls.__module__)}:{cls.__qualname__}"


def class_name(cls: type) -> str:
    """A name that no other class has, in this process or another."""
    path = path_of(cls)
    if _is_static(cls, path):
        return path
    if (name := _names.get(cls)) is None:
        definition = definition_of(cls)
        name = f"{path}#{definition.origin}.{definition.body}"
        if not definition.is_complete or _has_twin(cls) or _classes.setdefault(name, cls) is not cls:
            name += f"#{os.urandom(8).hex()}"
        name = _names.setdefault(cls, name)
        _classes[name] = cls
    return name


def _is_static(cls: type, path: str) -> bool:
    """Pydantic exposes `Page[Item]` or not by where it is first used, and for whichever `Item` came first."""
    return "[" not in path and exposed(path) is cls


def definition_of(cls: type, within: tuple[type, ...] = ()) -> Definition:
    if within:  # Classes may refer to each other, so this result depends on where the walk began.
        return define(cls, partial(_name_within, (*within, cls)))
    if (definition := _definitions.get(cls)) is None:
        definition = _definitions[cls] = define(cls, partial(_name_within, (cls,)))
    return definition


def _name_within(within: tuple[type, ...], cls: type) -> str:
    path = path_of(cls)
    if cls in within or cls.__module__ == "builtins" or _is_static(cls, path):
        return path
    if len(within) > 4:
        return f"{path}##"
    definition = definition_of(cls, within)
    is_known = definition.is_complete and not _has_twin(cls, within)
    return f"{path}#{definition.origin}.{definition.body}{'' if is_known else '#'}"


def _has_twin(cls: type, within: tuple[type, ...] = ()) -> bool:
    name, definition = cls.__name__, definition_of(cls, within)
    siblings: list[type] = type.__subclasses__(cls.__bases__[0])
    return any(
        other is not cls
        and path_of(other) == path_of(cls)
        and not _is_draft_of(other, cls)
        and definition_of(other, within) == definition
        for other in reversed(siblings)
        if other.__name__ == name
    )


def _is_draft_of(other: type, cls: type) -> bool:
    """`dataclass(slots=True)` makes a second class, and leaves the first to the garbage collector."""
    fields = vars(cls).get("__dataclass_fields__")
    return fields is not None and vars(other).get("__dataclass_fields__") is fields


def find_class(name: str) -> type | None:
    """The class of that name, if this process already has it."""
    path, *digests = name.split("#")
    if not digests:
        return exposed(path)
    if name not in _classes and len(digests) == 1 and time.monotonic() > _not_found.get(name, 0):
        for cls in classes_called(path.partition(":")[2]):
            class_name(cls)
        if len(_not_found) > _MAX_RUN_TIME_CLASSES:
            _not_found.clear()
        _not_found[name] = time.monotonic() + _SEARCH_AGAIN_AFTER
    return _classes.get(name)


def classes_called(qualified_name: str) -> list[type]:
    """Those that this process has, in any module. It takes milliseconds."""
    found = [cls for cls in _descendants(object) if cls.__qualname__ == qualified_name]
    return [
        c
        for c in found
        if not any("__slots__" in vars(o) and o is not c and _is_draft_of(c, o) for o in found)
    ]


def _descendants(base: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(base)
    for cls in children:
        if cls.__bases__[0] is base:
            yield cls
            yield from _descendants(cls)


def exposed(path: str) -> type | None:
    module, _, qualified_name = path.partition(":")
    found: object = sys.modules.get(module)
    if found is None and module == module_name("__main__"):
        found = sys.modules.get("__main__")
    for part in qualified_name.split("."):
        # Not getattr: it would run a module's __getattr__, or wake a lazy module.
        try:
            found = object.__getattribute__(found, "__dict__")[part]
        except (AttributeError, KeyError):
            return None
    return found if isinstance(found, type) else None


def remember(table: dict[type, T], cls: type, entry: T) -> None:
    """Fill a table by class, without keeping a run-time class alive.

    A weak table wouldn't do: entries refer to their classes, and hits need a plain dict. So those of run-time
    classes are dropped before each full garbage collection, and made again when they are needed.
    """
    if not _is_static(cls, path_of(cls)):
        if len(_borrowed) >= _MAX_RUN_TIME_CLASSES:
            _let_go()
        if _before_collection not in gc.callbacks:
            gc.callbacks.append(_before_collection)
        _borrowed.append((table, cls))  # type: ignore[arg-type]
    table[cls] = entry


def _before_collection(phase: str, details: dict[str, int]) -> None:
    if details["generation"] == 2 and phase == "start":
        _let_go()


def _let_go() -> None:
    entries = _borrowed[:]
    del _borrowed[: len(entries)]
    for table, cls in entries:
        table.pop(cls, None)
