"""The context variables that are set for a request. Reads of them can't be tracked, so all are in the key."""

import decimal
import re
import sys
from collections.abc import Collection, Iterator
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

from cachelayer.web import harmless
from cachelayer.web.fingerprints.context_origins import attributes_in, name_of, origin_of
from cachelayer.web.http.key_rules import KeyRules, matcher

_MOST_KNOWN, _MOST_ITEMS = 1000, 100
_LOCALS = "asgiref.local", "werkzeug.Local"
_HARMLESS_PACKAGES = frozenset(harmless.CONTEXT_PACKAGES.split())
_is_harmless = matcher(harmless.CONTEXT_NAMES.split())
_is_request_id = re.compile(
    f"_*({'|'.join(harmless.REQUEST_IDS.split()).replace('_', '[-_]?')})(_?(ctx|context|var))*", re.IGNORECASE
).fullmatch


class _Variable(NamedTuple):
    name: str
    origin: str


class ContextValue(NamedTuple):
    origin: str
    name: str
    """As the log and `ignore` spell it, such as "context:tenant"."""
    value: object


class ContextVariables:
    def __init__(self, rules: KeyRules) -> None:
        self._is_ignored = rules.ignores_context
        self._known: dict[ContextVar[Any], _Variable | None] = {}
        """None for those that never count."""

    def current(self, keyed: Collection[str]) -> list[ContextValue]:
        """The values for the key. The variables of the `keyed` modules are in the key already."""
        found: list[ContextValue] = []
        for variable, value in copy_context().items():
            try:
                known = self._known[variable]
            except KeyError:
                if len(self._known) >= _MOST_KNOWN:
                    self._known.clear()
                known = self._known[variable] = self._classify(variable, value, keyed)
            if known:
                found += self._values(known, value)
        return found

    def _classify(self, variable: ContextVar[Any], value: Any, keyed: Collection[str]) -> _Variable | None:
        name = name_of(variable)
        if _is_harmless(name) or self._is_left_out(name):
            return None
        if name in ("current_context", "decimal_context") and type(value) is decimal.Context:
            return None
        if name == "asgiref.local" and _is_djangos_own(attributes_in(value)):
            return None
        origin = origin_of(variable)
        module = origin.partition(":")[0]
        is_harmless = module.partition(".")[0] in _HARMLESS_PACKAGES or module in keyed
        is_harmless = is_harmless or _is_of_connection_handler(origin)
        return None if is_harmless else _Variable(name, origin)

    def _values(self, variable: _Variable, value: Any) -> Iterator[ContextValue]:
        """The items of a dictionary or a `Local` count one by one, since a request's id may be among them."""
        name, origin = variable
        if name in _LOCALS:
            items, prefix = attributes_in(value), ""
        elif type(value) is dict and len(value) <= _MOST_ITEMS and all(isinstance(key, str) for key in value):
            items, prefix = value, f"{name}."
            yield ContextValue(origin, f"context:{name}", ())
        else:
            yield ContextValue(origin, f"context:{name}", value)
            return
        for key, item in items.items():
            if not (self._is_left_out(text := str.__str__(key)) or self._is_ignored(prefix + text)):
                yield ContextValue(f"{origin}[{text}]", f"context:{prefix}{text}", item)

    def _is_left_out(self, name: str) -> bool:
        return bool(_is_request_id(name) or self._is_ignored(name))


def _is_of_connection_handler(origin: str) -> bool:
    """Django's handlers of caches, task backends and the like hold only what the settings describe."""
    module, _, path = origin.partition(":")
    name, _, attribute = path.partition(".")
    owner = getattr(sys.modules.get(module), "__dict__", {}).get(name)
    handler = getattr(sys.modules.get("django.utils.connection"), "BaseConnectionHandler", ())
    return attribute == "_connections" and issubclass(type(owner), handler)


def _is_djangos_own(attributes: dict[str, Any]) -> bool:
    """Django makes a `Local` for each URL resolver, async thread's connections, and override of `CACHES`."""
    cache = getattr(sys.modules.get("django.core.cache.backends.base"), "BaseCache", ())
    return bool(attributes) and (
        attributes.keys() == {"populating"}
        or all(issubclass(type(value), cache) for value in attributes.values())
        or all(
            hasattr(type(value), "get_new_connection") and value.alias == name
            for name, value in attributes.items()
        )
    )
