"""The fingerprint of any object that middleware or a dependency hands to a view.

It follows the state that pickle would save. A request reads a bounded number of values: where an object has
more, its largest parts are remembered by identity. The small parts beside them, such as the user in a holder
that middleware changes in place, are read every time.
"""

import copyreg
import marshal
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import lru_cache
from hashlib import blake2b
from math import inf
from operator import attrgetter
from pickle import PickleBuffer
from types import MappingProxyType, SimpleNamespace
from typing import Any, NamedTuple

from cachelayer.serialization.classes import class_name
from cachelayer.serialization.keys import PLAIN
from cachelayer.strategies.object_parts import is_from_library
from cachelayer.web.fingerprints.extractors import RECORDS, ROWS, Extractor, extractor_for, own_attributes
from cachelayer.web.fingerprints.large_objects import LargeObjects

# Costs are in plain values, such as one number.
_COST_FOR_A_REQUEST, _COST_OF_AN_OBJECT, _BYTES_IN_A_VALUE = 5000, 5, 64
_WORTH_REMEMBERING = 50
_LONG_TEXT, _FEW_ITEMS, _MANY_ITEMS, _PARTS_OF_A_TABLE = 1000, 30, 100, 10
_NUMBERS = frozenset({int, float, bool, type(None)})
_SCALARS = _NUMBERS | {str, bytes}
_CONTAINERS = frozenset({list, tuple, dict})
_OUTSIDE = -1
_PICKLING = "__reduce_ex__", "__reduce__", "__getstate__"
_large_objects = {False: LargeObjects(), True: LargeObjects()}
"""One table for each value of `by_own_key`, since the fingerprints differ."""


def fingerprint_of(
    value: Any,
    tracked: Collection[object] = (),
    can_track: Callable[[object], bool] | None = None,
    by_own_key: bool = False,
    on_row: Callable[[object], None] | None = None,
) -> Hashable:
    """Equal only for objects that are alike, in any process. None if the value can't be compared.

    It may refer to objects that are `tracked`, or that `can_track` accepts, since what is read of those is
    noted. An object's `__cache_key__` stands for it if `by_own_key`, and otherwise only as a last resort.
    `on_row` is called with each database row that is read.
    """
    cls = type(value)
    if cls in _NUMBERS or (cls in PLAIN and len(value) < _LONG_TEXT):
        return cls.__name__, value.hex() if cls is float else value
    if cls is object:  # It has nothing but its identity.
        return None
    for uses_keys in (True,) if by_own_key else (False, True):
        try:
            return _of_flat_object(value, uses_keys) or _Walk(tracked, can_track, uses_keys, on_row).of(value)
        except Exception:  # Such as pickle's TypeError, or whatever a lazy object raises.
            continue
    return None


def _of_flat_object(value: Any, by_own_key: bool) -> Hashable:
    """The quick way for the usual case, such as a user with a name and a list of roles. None for others."""
    cls: Any = type(value)
    name, has_own_key, is_proxy, extractor = _traits(cls)
    if cls in _CONTAINERS:
        return _digest(value) if _is_flat(value) else None
    if extractor not in RECORDS or extractor is None or is_proxy or (has_own_key and by_own_key):
        return None
    parts = extractor(value)
    for part in parts:
        kind = type(part)
        is_short = kind in _NUMBERS or (kind is str and len(part) < _LONG_TEXT)
        if not (is_short or (kind in _CONTAINERS and _is_flat(part))):
            return None
    return _digest((name, parts))


def _digest(content: Any) -> Hashable:
    return (blake2b(marshal.dumps(content, 2), digest_size=16).digest(),)


def _is_flat(container: Any) -> bool:
    """Whether it has only a few short values, and so can stand for itself."""
    if len(container) > _FEW_ITEMS:
        return False
    for part in (*container, *container.values()) if type(container) is dict else container:
        if not (type(part) in _NUMBERS or (type(part) is str and len(part) < _LONG_TEXT)):
            return False
    return True


class _Part(NamedTuple):
    cost: int
    value: object
    fingerprint: Hashable


class _Walk:
    def __init__(
        self,
        tracked: Collection[object],
        can_track: Callable[[object], bool] | None,
        by_own_key: bool,
        on_row: Callable[[object], None] | None,
    ) -> None:
        self._tracked, self._can_track, self._by_own_key = tracked, can_track, by_own_key
        self._on_row = on_row
        self._large = _large_objects[by_own_key]
        self._cost = 0
        self._open: dict[int, int] = {}
        """The objects around the current one, with their depths."""
        self._done: dict[int, tuple[object, Hashable, float]] = {}
        self._reach: float = inf
        """The depth of the outermost object that the current one refers back to."""
        self._is_in_whole = False
        """Inside an object that is remembered as a whole or not at all."""
        self._wholes: set[int] = set()

    def of(self, value: object) -> Hashable:
        fingerprint = self._find(value)
        if self._cost > _COST_FOR_A_REQUEST and self._reach >= 0:
            self._remember([_Part(self._cost, value, fingerprint)], 0)
        return fingerprint

    def each(self, parts: Sequence[Any]) -> list[Hashable]:
        began, fingerprints, costly = self._cost, [], []
        for part in parts:
            cls = type(part)
            if cls in _NUMBERS or (cls in _SCALARS and len(part) < _LONG_TEXT):
                fingerprints.append(part)
                continue
            if cls in _CONTAINERS and _is_flat(part):
                fingerprints.append(part)
                self._cost += len(part)
                continue
            before, reach, self._reach = self._cost, self._reach, inf
            fingerprints.append(fingerprint := self._find(part))
            if self._reach >= len(self._open) and self._cost - before > _WORTH_REMEMBERING:
                costly.append(_Part(self._cost - before, part, fingerprint))
            self._reach = min(reach, self._reach)
        self._cost += len(parts)
        if self._cost - began > _COST_FOR_A_REQUEST and not self._is_in_whole:
            self._remember(costly, began + _COST_FOR_A_REQUEST)
        return fingerprints

    def _remember(self, parts: list[_Part], budget: int) -> None:
        """Remember bulk data and the many similar parts of a table. Other objects may change in place."""
        counts = Counter(type(part.value) for part in parts)
        for cost, value, fingerprint in sorted(parts, key=attrgetter("cost"), reverse=True):
            if counts[type(value)] >= _PARTS_OF_A_TABLE or (
                self._cost > budget and id(value) in self._wholes
            ):
                self._large.add(value, fingerprint)
                self._cost -= cost

    def _find(self, value: Any) -> Hashable:
        key = id(value)
        if key in self._open:
            self._reach = self._open[key]
            return "cycle", len(self._open) - self._open[key]
        if key in self._done:
            _, fingerprint, self._reach = self._done[key]
            return fingerprint
        if fingerprint := self._large.get(value):
            return fingerprint
        if type(value) not in _CONTAINERS and (
            key in map(id, self._tracked) or (self._can_track and self._can_track(value))
        ):
            self._reach = _OUTSIDE
            return ("tracked",)
        self._open[key] = depth = len(self._open)
        was_in_whole = self._is_in_whole
        fingerprint = _digest(self._content(value))
        del self._open[key]
        if self._is_in_whole and not was_in_whole:
            self._wholes.add(key)
        self._is_in_whole = was_in_whole
        self._done[key] = value, fingerprint, self._reach if self._reach < depth else inf
        return fingerprint

    def _content(self, value: Any) -> Any:
        cls: Any = type(value)
        if cls is dict:
            return "dict", self._items(value, [*value, *value.values()])
        if cls is list or cls is tuple:
            return cls.__name__, self._items(value, value)
        if cls is set or cls is frozenset:
            return cls.__name__, sorted(marshal.dumps(each, 2) for each in self._items(value, list(value)))
        if cls in (str, bytes, bytearray, PickleBuffer):
            data = value.encode(errors="surrogatepass") if cls is str else PickleBuffer(value).raw()
            self._cost += len(data) // _BYTES_IN_A_VALUE
            self._is_in_whole = True
            return cls.__name__, blake2b(data).digest()
        if issubclass(cls, type):
            return "class", class_name(value)
        self._cost += _COST_OF_AN_OBJECT
        name, has_own_key, is_proxy, extractor = _traits(cls)
        if has_own_key and self._by_own_key:
            key = value.__cache_key__
            return "key", name, self.each([key() if callable(key) else key])
        if is_proxy:  # One of Flask's proxies, which differs between requests.
            content = self.each([value._get_current_object()])
            self._reach = _OUTSIDE
            return "proxy", content
        if extractor:
            self._is_in_whole |= cls is MappingProxyType and len(value) > _MANY_ITEMS
            parts = extractor(value)
            if self._on_row and extractor in ROWS:
                self._on_row(value)
            return "extractor", name, self.each(parts)
        return "object", self._pickled(value)

    def _items(self, container: Collection[object], parts: Sequence[Any]) -> list[Any]:
        if len(container) > _MANY_ITEMS:
            self._is_in_whole = True
            if _NUMBERS.issuperset(map(type, parts)):
                self._cost += len(parts)
                return list(parts)
        return self.each(parts)

    def _pickled(self, value: Any) -> object:
        cls: Any = type(value)
        reducer: Any = copyreg.dispatch_table.get(cls)
        reduced: Any = reducer(value) if reducer else value.__reduce_ex__(5)
        if isinstance(reduced, str):  # The name of a global, though a local wrapper gives one too.
            return self.each([cls, getattr(value, "__module__", None), reduced, own_attributes(value)])
        make, arguments, *rest = reduced
        state, items, pairs = (*rest, None, None, None)[:3]
        if issubclass(cls, dict | list | tuple | set):
            self._is_in_whole |= len(value) > _MANY_ITEMS
        elif not _shows_its_attributes(cls):  # Its state is made anew each time, as a data frame's is.
            self._is_in_whole = True
        if _has_own_pickling(cls):  # It may leave out an attribute that a page shows.
            state = state, own_attributes(value)
        maker = None if make is vars(copyreg)["__newobj__"] else make
        return self.each([maker, len(arguments), *arguments, state, *(items or ()), *(pairs or ())])


@lru_cache(1000)
def _traits(cls: Any) -> tuple[str, bool, bool, Extractor | None]:
    name = class_name(cls)
    return name, hasattr(cls, "__cache_key__"), hasattr(cls, "_get_current_object"), extractor_for(cls)


@lru_cache(1000)
def _has_own_pickling(cls: Any) -> bool:
    """Whether it is one of the app's classes, and chooses what pickle saves."""
    return not is_from_library(cls) and any(
        getattr(cls, hook) is not getattr(object, hook) for hook in _PICKLING
    )


def _shows_its_attributes(cls: Any) -> bool:
    return (
        all(getattr(cls, hook) is getattr(object, hook) for hook in _PICKLING)
        or issubclass(cls, SimpleNamespace)
        or hasattr(cls, "__dataclass_fields__")
        or hasattr(cls, "__attrs_attrs__")
        or cls.__name__ == "partial"
    )
