"""A digest of how an app, or a part of one, is configured. It is the same in every process."""

import secrets
import time
from collections.abc import Hashable, Iterator, Mapping
from datetime import datetime
from random import Random
from typing import Any, NamedTuple

from cachelayer.logs import log
from cachelayer.serialization.keys import digest
from cachelayer.strategies.fingerprint import Walk
from cachelayer.strategies.object_parts import current_parts
from cachelayer.web.fingerprints.connections import address_of, is_connection
from cachelayer.web.fingerprints.objects import fingerprint_of

_STARTED = time.time() - 600  # With room for the imports before this one.
_MOMENT = b"a moment of this process"
_PICKLING = "__getstate__", "__reduce__", "__reduce_ex__"
_FOLLOWED = {
    "jinja2": ("loader", "searchpath", "mapping", "globals", "filters", "tests", "policies"),
    "starlette": ("env",),
    "sqlalchemy": ("kw",),
}
"""The attributes that lead to the templates of an engine, and to the database of a session maker."""


class Configuration(NamedTuple):
    digest: bytes
    libraries: tuple[bytes, ...]
    """The digests that leave something out: those of libraries' objects and of recent times."""
    unknown: list[object]
    """The connections in it that don't say where they lead."""
    engines: list[object]
    """The Jinja environments in it."""


def read_configuration(name: str, value: object, *left_out: object) -> Configuration:
    """`name` says what the value is, for the log."""
    walk = _ConfigurationWalk(left_out)
    try:
        content = walk.fingerprint(value, value)
    except Exception as error:  # Too deep, or changing meanwhile. No other app may be taken for this one.
        log.warning("%s can't be read (%s), so each process keeps its own pages", name, type(error).__name__)
        return Configuration(token := secrets.token_hex().encode(), (token,), [], [])
    return Configuration(digest(content), tuple(sorted(set(walk.libraries))), walk.unknown, walk.engines)


def added_attributes(app: object, new_app: object) -> list[tuple[str, object]]:
    """The attributes that the framework didn't put on the app, such as `app.settings`."""
    return [
        (name, value)
        for name, value in sorted(vars(app).items())
        if not (name.startswith("_") or name in vars(new_app) or hasattr(type(new_app), name))
    ]


class _ConfigurationWalk(Walk):
    """It reads objects as they are now, and adds what a library's object shows of its configuration."""

    def __init__(self, left_out: tuple[object, ...]) -> None:
        super().__init__()
        self._is_inside_mutable, self._left_out = True, set(map(id, left_out))
        self.libraries: list[bytes] = []
        self.unknown: list[object] = []
        self.engines: list[object] = []

    def _describe_new(self, value: Any, place: str) -> Hashable:
        cls = type(value)
        is_proxy = hasattr(cls, "_get_current_object") or hasattr(cls, "_wrapped")  # Perhaps of the request.
        if id(value) in self._left_out or is_proxy or str(cls.__module__).startswith("cachelayer."):
            return cls.__name__
        if _is_recent(value):
            self.libraries.append(_MOMENT)
            return _MOMENT
        return super()._describe_new(value, place)

    def _content(self, value: Any, place: str) -> Hashable:
        if not is_connection(type(value)) and (type(value) in (list, set) or list(current_parts(value))):
            return super()._content(value, place)
        content = type(value).__name__, self._of_library(value, place)
        self.libraries.append(digest(content))
        return content

    def _of_library(self, value: Any, place: str) -> Hashable:
        cls: Any = type(value)
        if cls.__module__ == "jinja2.environment":
            self.engines.append(value)
        if is_connection(cls) and (address := address_of(value)):
            return address
        if _is_data(cls) and (content := fingerprint_of(value)):
            return content
        if is_connection(cls) or hasattr(cls, "close"):
            self.unknown.append(value)
        return self._all(cls, _settings_of(value), place)


def _is_data(cls: Any) -> bool:
    """Whether it is data, such as a data frame or a URL. A queue isn't, since it changes with use."""
    if hasattr(cls, "__array__") or (cls.__eq__ is not object.__eq__ and cls.__hash__):
        return True
    is_live = hasattr(cls, "close") or issubclass(cls, Mapping | Random | Iterator)
    return not is_live and any(getattr(cls, hook) is not getattr(object, hook) for hook in _PICKLING)


def _settings_of(value: object) -> list[tuple[str, object]]:
    """The public, simple attributes of a library's object. Its other attributes change as it is used."""
    found = getattr(value, "__dict__", {}) if type(value).__dictoffset__ else {}
    followed = _FOLLOWED.get(str(type(value).__module__).partition(".")[0], ())
    return [
        (name, found[name])
        for name in sorted(found, key=str)
        if name in followed or (str(name)[:1] != "_" and type(found[name]) in (str, int, bool))
    ]


def _is_recent(value: object) -> bool:
    """Whether it is a time in this process's life, such as its start. Those differ between workers."""
    if type(value) is datetime and 2000 < value.year < 3000:
        value = value.timestamp()
    return type(value) is float and _STARTED <= value <= time.time()
