"""Where a context variable is defined. Its name isn't enough: two may share one, as all of asgiref's do."""

import gc
import secrets
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from types import FunctionType, ModuleType
from typing import Any

from cachelayer.serialization.classes import module_name
from cachelayer.web import harmless

_PACKAGES_FIRST = {*harmless.CONTEXT_PACKAGES.split(), "django"}
_LOCALS = "asgiref.local", "werkzeug.local"
_MOST_KNOWN, _MOST_SEARCHES_FOR_A_NAME = 1000, 20
_origins: dict[ContextVar[Any], str] = {}
_exposed: dict[ContextVar[Any], str] = {}
"""The origin of every variable that a search has found so far."""
_misses: Counter[str] = Counter()


def origin_of(variable: ContextVar[Any]) -> str:
    """Such as "shop.tenants:current". It is the same in every process, and never that of another variable.

    A variable that no module exposes goes by its name. If it has a namesake too, nothing tells other
    processes which is which, so its origin is random.
    """
    if (origin := _origins.get(variable)) is None:
        name = name_of(variable)
        if len(_origins) >= _MOST_KNOWN:  # Some code makes a variable for each request.
            _origins.clear()
        may_search = _misses[name] < _MOST_SEARCHES_FOR_A_NAME and len(_misses) < _MOST_KNOWN
        if not (origin := _search(variable) if may_search else _exposed.get(variable)):
            is_alone = may_search and not _misses[name] and not _has_hidden_namesake(variable)
            origin = ":" + (name if is_alone else secrets.token_hex())
            _misses.update([name] * may_search)
        origin = _origins.setdefault(variable, origin)
    return origin


def name_of(variable: ContextVar[Any]) -> str:
    """The variable's name, without the address that Werkzeug puts in it."""
    return variable.name.partition("<")[0]


def _has_hidden_namesake(variable: ContextVar[Any]) -> bool:
    return name_of(variable).lower().startswith(_LOCALS) or any(
        type(other) is ContextVar
        and other.name == variable.name
        and other is not variable
        and not _search(other)
        for other in gc.get_objects()
    )


def _search(wanted: ContextVar[Any]) -> str | None:
    """A module comes before those that import from it, since it is the first to finish."""

    def order(name: str) -> tuple[bool, bool]:
        return name.partition(".")[0] not in _PACKAGES_FIRST, name.endswith("main__")

    modules, seen = sys.modules.copy(), set[int]()
    for name in sorted(modules, key=order):
        if wanted in _exposed:
            break
        for variable, path in _variables(_attributes(modules[name]), seen, looks_inside=True):
            _exposed.setdefault(variable, f"{module_name(name)}:{path}")
    return _exposed.get(wanted)


def _variables(names: Mapping[str, Any], seen: set[int], looks_inside: bool) -> Iterator[tuple[Any, str]]:
    """The context variables among a module's globals, and among the attributes of those globals."""
    for name, value in names.items():
        cls = type(value)
        if cls is ContextVar:
            yield value, name
        elif type.__getattribute__(cls, "__module__") in _LOCALS:
            if variable := variable_of(value):
                yield variable, name
        elif looks_inside and not issubclass(cls, ModuleType | FunctionType) and id(value) not in seen:
            seen.add(id(value))
            for variable, path in _variables(_attributes(value), seen, looks_inside=False):
                yield variable, f"{name}.{path}"


def _attributes(value: object) -> Mapping[str, Any]:
    """An object's attributes, read in a way that doesn't load a lazy object."""
    try:
        owner: Any = type if issubclass(type(value), type) else object
        return dict(owner.__getattribute__(value, "__dict__"))
    except Exception:
        return {}


def variable_of(local: object, depth: int = 4) -> Any:
    """The context variable behind a `Local`, or None. Each release keeps it in a different place."""
    for part in gc.get_referents(local):
        if type(part) is ContextVar:
            return part
        is_storage = type(part) is dict or type(part).__module__ in _LOCALS
        if is_storage and depth > 1 and (variable := variable_of(part, depth - 1)):
            return variable
    return None


def attributes_in(storage: Any) -> dict[str, Any]:
    """The attributes of a `Local`, from its variable's value. Newer releases of asgiref wrap them."""
    return storage if isinstance(storage, dict) else storage.data
