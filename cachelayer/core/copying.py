"""The cheapest complete way to copy a value, and what the value weighs, worked out once when it is cached.

A copier fits every value of one layout, so equal layouts share a copier, and a list of like rows is
copied by one `map`.
"""

import pickle
from collections.abc import Callable, Iterable
from functools import lru_cache
from sys import getsizeof
from typing import Any

from cachelayer.core.codec import NATIVE
from cachelayer.core.kinds import Kind, Unsupported, kind_of

Copier = Callable[[Any], Any]
Patches = tuple[tuple[Any, Copier], ...]

_SCALAR_EXTRA = 64  # What a UUID, a path or a zoned time holds beyond its own size.
_SHARED_PATCHES = 16
_PATCH_BYTES = 80
_COPIER_BYTES = 400


def snapshot(value: Any, isolate: bool, stored_bytes: int) -> tuple[Any, Copier | None, int]:
    """Return a form of the value to keep, the way to copy it out (None to share it), and its size."""
    if type(value) in NATIVE:
        return value, None, getsizeof(value)
    survey = _Survey()
    try:
        copier = survey.plan(value)
    except (Unsupported, RecursionError):  # It was pickled, so its layout is unknown.
        if not isolate:
            return value, None, 4 * stored_bytes
        pickled = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        return pickled, pickle.loads, getsizeof(pickled)
    if copier is None or not isolate:
        return value, None, survey.size
    return copier(value), copier, survey.size + _COPIER_BYTES * len(survey.copiers)


def is_immutable(value: object) -> bool:
    try:
        return _Survey().plan(value) is None
    except (Unsupported, RecursionError):
        return False


def frozen_size(frozen: object) -> int:
    """The weight of a local key."""
    return getsizeof(frozen) + (sum(map(frozen_size, frozen)) if type(frozen) is tuple else 0)


class _Survey:
    def __init__(self) -> None:
        self.size = 0
        self.copiers: set[Copier] = set()

    def plan(self, value: Any) -> Copier | None:
        cls = type(value)
        self.size += getsizeof(value)
        if cls in NATIVE:
            return None
        if cls is dict:
            # Keys are shared like set members: whoever changes one has broken the dict anyway.
            self._plan_all(enumerate(value), value)
            patches = self._plan_all(value.items(), value.values())
            return self._patched(dict.copy, patches) if patches else dict.copy
        if cls is list:
            patches = self._plan_all(enumerate(value), value)
            if len(patches) == len(value) and len({copier for _, copier in patches}) == 1:
                return _each(patches[0][1])
            return self._patched(list.copy, patches) if patches else list.copy
        kind = kind_of(cls)
        if kind is None:
            raise Unsupported.type_of(value)
        if kind.scalar:
            self.size += _SCALAR_EXTRA
            return None
        parts = kind.split(value)
        patches = self._plan_all(enumerate(parts), parts)
        if kind.immutable and all(_only_holds_attributes(kind, *patch) for patch in patches):
            return None
        if cls in (set, frozenset):
            return _copy_members if patches else set.copy
        return self._patched(kind, patches)

    def _plan_all(self, places: Iterable[tuple[Any, Any]], items: Iterable[Any]) -> Patches:
        if NATIVE.issuperset(map(type, items)):
            self.size += sum(map(getsizeof, items))
            return ()
        return tuple([(place, copier) for place, item in places if (copier := self.plan(item))])

    def _patched(self, outer: Copier | Kind, patches: Patches) -> Copier:
        if len(patches) <= _SHARED_PATCHES and all(getsizeof(place) < 200 for place, _ in patches):
            copier = _shared_patcher(outer, patches)
        else:
            copier = _patcher(outer, patches)
        if copier not in self.copiers:
            self.copiers.add(copier)
            self.size += _PATCH_BYTES * len(patches)
        return copier


def _only_holds_attributes(kind: Kind, index: int, copier: Copier) -> bool:
    """Whether a part is the attribute dict of a frozen object, with nothing mutable in it."""
    return copier is dict.copy and kind.labels[index : index + 1] == ("",)


def _copy_members(members: Any) -> Any:
    """A set's copy may have another order, so a plan by position wouldn't fit it."""
    return type(members)(snapshot(member, True, 0)[0] for member in members)


@lru_cache(512)
def _each(copier: Copier) -> Copier:
    return lambda items: [*map(copier, items)]


def _patcher(outer: Copier | Kind, patches: Patches) -> Copier:
    """Copy the outer layer, then each place in it that holds something mutable."""
    shallow, build = (outer.split, outer.build) if isinstance(outer, Kind) else (outer, None)

    def copy(value: Any) -> Any:
        parts = shallow(value)
        for place, copier in patches:
            parts[place] = copier(parts[place])
        return parts if build is None else build(parts)

    return copy


_shared_patcher = lru_cache(512)(_patcher)
