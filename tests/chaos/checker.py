"""Finds the breaches of promises 1, 2, 3 and 8 in a history. It excuses only what docs/guarantees.md does."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from itertools import accumulate, pairwise
from typing import NamedTuple

from tests.chaos.history import GROUPS, MAX_STALENESS, ROWS, Kind, Scope

RECOVERY = 1.0
_INVALIDATIONS = Kind.UNDELIVERED, Kind.DELIVERED, Kind.CONFIRMED


class Breach(NamedTuple):
    promise: int
    what: str
    evidence: tuple


class Spans:
    def __init__(self, spans):
        spans = sorted(spans)
        self._starts, self._latest_ends = (
            [span[0] for span in spans],
            [*accumulate((s[1] for s in spans), max)],
        )

    def touch(self, start, end):
        before = bisect_right(self._starts, end)
        return before > 0 and self._latest_ends[before - 1] >= start


class Floor:
    """The invalidation with the highest version among those that had returned by some time."""

    def __init__(self, invalidations):
        invalidations = sorted(invalidations, key=lambda each: each.ended)
        self._ends = [each.ended for each in invalidations]
        self._highest = [*accumulate(invalidations, lambda a, b: b if b.version > a.version else a)]

    def above(self, version, at):
        before = bisect_left(self._ends, at)
        return self._highest[before - 1] if before and self._highest[before - 1].version > version else None


def _keys_of(invalidation):
    if invalidation.scope == Scope.GROUP:
        return range(invalidation.key % GROUPS, ROWS, GROUPS)
    return [invalidation.key] if invalidation.scope == Scope.ROW else range(ROWS)


def stale_reads(events, trouble):
    groups = defaultdict(list)
    for each in events:
        for scope in (Scope.ROW, Scope.PAGE) if each.kind in _INVALIDATIONS else ():
            groups[scope, each.key, each.process].append(each)
            for kind in (Kind.DELIVERED, Kind.CONFIRMED):
                groups[scope, each.key, kind.name] += [each] * (each.kind >= kind)
    floors = defaultdict(lambda: Floor([]), {place: Floor(some) for place, some in groups.items()})

    def missed(read, by, at):
        return floors[read.scope, read.key, by].above(read.version, at)

    for read in (each for each in events if each.kind == Kind.READ):
        if own := missed(read, read.process, read.began):
            yield Breach(2, "a process read what it had invalidated", (read, own))
        elif missed(read, "DELIVERED", read.began) and not was_cut_off(read, trouble):
            if late := missed(read, "DELIVERED", read.began - MAX_STALENESS * read.has_local_tier):
                yield Breach(
                    3 if read.has_local_tier else 2, "an old value outlived its invalidation", (read, late)
                )
            elif confirmed := missed(read, "CONFIRMED", read.began):
                yield Breach(3, "an old value was read after wait=True had returned", (read, confirmed))


def was_cut_off(read, trouble):
    """A process that can't reach the server keeps what it has loaded itself for `max_staleness`."""
    if read.loaded_by != read.process or not trouble[read.process].touch(read.loaded_at, read.ended):
        return False
    # A read may have to wait out a timeout, or its process be paused, before that time begins.
    return trouble[read.process].touch(read.began - MAX_STALENESS - RECOVERY, read.ended)


def _cut_short(events):
    """The invalidations that never returned, each lasting until its process was last heard of."""
    returned = {(each.process, each.began) for each in events if each.kind in _INVALIDATIONS}
    last_heard = defaultdict(float)
    for each in events:
        last_heard[each.process] = max(last_heard[each.process], each.ended)
    return [
        each._replace(kind=Kind.UNDELIVERED, ended=last_heard[each.process])
        for each in events
        if each.kind == Kind.BEGUN and (each.process, each.began) not in returned
    ]


class _StalledFills:
    """Where a fill takes several steps, one that stalls before the last can overwrite the next entry.

    1. A load ends, and its caller stalls just before storing the result.
    2. The key is invalidated.
    3. Another load stores a new entry.
    4. The first caller goes on and stores its void result, so the key is loaded once more.
    """

    def __init__(self, events):
        self._call_ends = {
            (each.process, each.began): each.ended for each in events if each.kind == Kind.READ
        }
        self._used = set()

    def excuse(self, overwritten, loads, invalidations):
        """Whether one of the entry's `loads` may have overwritten a load's result. Each can do so once."""
        for stalled in loads:
            call_ended = self._call_ends.get((stalled.process, stalled.loaded_at), 0)
            if (
                stalled.ended < overwritten.ended < call_ended
                and stalled not in self._used
                and invalidations.touch(stalled.ended, overwritten.ended)
            ):
                self._used.add(stalled)
                return True
        return False


def needless_loads(events, faults, fills_in_steps):
    loads, reasons = defaultdict(list), defaultdict(list)
    stalled_fills = _StalledFills(events) if fills_in_steps else None
    for each in events + _cut_short(events):
        if each.kind == Kind.LOAD:
            loads[each.scope, each.key].append(each)
        elif each.kind in _INVALIDATIONS:
            for scope in (Scope.ROW, Scope.PAGE):
                for key in _keys_of(each):
                    reasons[scope, key].append((each.began, each.ended))
    for place, some in loads.items():
        invalidations = Spans(reasons[place])
        for first, second in pairwise(sorted(some, key=lambda each: each.began)):
            since = min(first.loaded_at, second.loaded_at)
            if not (
                invalidations.touch(since, second.began)
                or faults.touch(since - RECOVERY, second.ended)
                or (stalled_fills and stalled_fills.excuse(first, some, invalidations))
            ):
                yield Breach(1, "a key was loaded twice", (first, second))


def lost_writes(events, saved):
    for put in (each for each in events if each.kind == Kind.PUT):
        if saved.get(put.key, -1) < put.version:
            yield Breach(8, "an acknowledged write was not saved", (put, saved.get(put.key)))


def breaches(events, faults, saved, fills_in_steps):
    """`faults` are spans of time. Without `saved`, the journal hasn't been flushed yet."""
    troubles = defaultdict(list)
    for each in events:
        if each.kind == Kind.TROUBLE:
            troubles[each.process].append((each.began, each.ended))
    trouble = defaultdict(lambda: Spans([]), {process: Spans(spans) for process, spans in troubles.items()})
    any_fault = Spans([*faults, *(span for spans in troubles.values() for span in spans)])
    found = [*stale_reads(events, trouble), *needless_loads(events, any_fault, fills_in_steps)]
    return found + ([] if saved is None else list(lost_writes(events, saved)))
