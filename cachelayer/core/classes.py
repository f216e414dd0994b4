"""Names for classes that every process agrees on, and the way back from a name, without importing."""

import sys
from itertools import count
from pathlib import Path

_seen: dict[str, type] = {}


def module_name(name: str) -> str:
    """The name under which other processes would import a module, even if it runs as a script here."""
    if name not in ("__main__", "__mp_main__"):
        return name
    main = sys.modules.get(name)
    if spec := getattr(main, "__spec__", None):
        return str(spec.name)
    return Path(getattr(main, "__file__", "__main__")).stem


def class_name(cls: type) -> str:
    """Name a class. Those that no module exposes, and that share a name, are numbered."""
    name = f"{module_name(cls.__module__)}:{cls.__qualname__}"
    if _exposed(name) is cls:
        return name
    candidates = (f"{name}#{number}" for number in count(1))
    return next(candidate for candidate in candidates if _seen.setdefault(candidate, cls) is cls)


def find_class(name: str) -> type | None:
    """The class of that name, if this process already has it."""
    return _seen.get(name) or _exposed(name)


def _exposed(name: str) -> type | None:
    module, _, path = name.partition(":")
    found: object = sys.modules.get(module)
    if found is None and module == module_name("__main__"):
        found = sys.modules.get("__main__")
    for part in path.split("."):
        # Not getattr: it would run a module's __getattr__, or wake a lazy module.
        try:
            found = object.__getattribute__(found, "__dict__")[part]
        except (AttributeError, KeyError):
            return None
    return found if isinstance(found, type) else None
