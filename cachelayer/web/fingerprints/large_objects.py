"""The fingerprints of large objects, so that one that every request is handed is read only once."""

import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

_MOST_HELD = 1000
_SIZED = str, bytes, bytearray, list, tuple, dict, set, frozenset


class _Entry(NamedTuple):
    get: Callable[[], object]
    length: int
    fingerprint: Hashable


class LargeObjects:
    """By identity. An entry ends with its object, so that a new object at the same address is never found."""

    def __init__(self) -> None:
        self._entries: dict[int, _Entry] = {}
        self._held: dict[int, list[object]] = {}
        """Those that can't be referred to weakly, such as lists."""

    def get(self, value: object) -> Hashable:
        entry = self._entries.get(id(value))
        if entry and entry.get() is value and entry.length == _length(value):
            return entry.fingerprint
        return None

    def add(self, value: object, fingerprint: Hashable) -> None:
        key = id(value)
        try:
            get: Callable[[], object] = weakref.ref(value, lambda _: self._entries.pop(key, None))
        except TypeError:
            self._release_unused()
            self._held[key] = holder = [value]
            get = lambda: holder[0]  # noqa: E731
        self._entries[key] = _Entry(get, _length(value), fingerprint)

    def _release_unused(self) -> None:
        for key, holder in self._held.copy().items():
            # The two references are the holder's and the argument.
            if sys.getrefcount(holder[0]) <= 2 or len(self._held) >= _MOST_HELD:
                self._entries.pop(key, None)
                self._held.pop(key, None)


def _length(value: Any) -> int:
    return len(value) if issubclass(type(value), _SIZED) else 0
