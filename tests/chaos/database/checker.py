"""Finds the breaches of promise 9 in a history."""

from bisect import bisect_right
from collections import defaultdict

from tests.chaos.checker import RECOVERY, Breach, Floor, Spans, was_cut_off
from tests.chaos.database.history import Kind
from tests.chaos.history import MAX_STALENESS

UNCOMMITTED = "a value was read that had not been committed"
NOT_READ_BACK = "a transaction didn't see its own write"
OWN_COMMIT = "a process read what its own commit had replaced"
OTHERS_COMMIT = "an old value outlived another process's commit"
LOST = "an old value outlived its row in the outbox"
LATE = "an old value outlived a commit by more than max_staleness"

_RETURNED = Kind.COMMITTED, Kind.COMMITTED_CUT_OFF
_PROOF_OF_COMMIT = *_RETURNED, Kind.COMMITTED_OUTSIDE, Kind.CRASHED, Kind.READ


def _grouped(events, place, make):
    groups = defaultdict(list)
    for each in events:
        groups[place(each)].append(each)
    return defaultdict(lambda: make([]), {at: make(some) for at, some in groups.items()})


def _spans(events):
    return [(each.began, each.ended) for each in events]


class _History:
    def __init__(self, events):
        self._by_kind = _grouped(events, lambda each: each.kind, list)
        self._committing = {(each.key, each.version): each.began for each in self.of(Kind.COMMITTING)}

    def of(self, *kinds):
        return [each for kind in kinds for each in self._by_kind[kind]]

    def may_be_committed(self, seen):
        return not seen.version or self._committing.get((seen.key, seen.version), seen.ended) < seen.ended

    def commits(self):
        """The first proof of each commit. If its process was killed at random, that is somebody's read."""
        first = {}
        for each in filter(self.may_be_committed, self.of(*_PROOF_OF_COMMIT)):
            if each.ended <= first.get((each.key, each.version), each).ended:
                first[each.key, each.version] = each
        return list(first.values())

    def deliveries(self):
        """Each commit, as ending when the outbox was next found empty."""
        drains = sorted(_spans(self.of(Kind.DRAINED)))
        for commit in self.commits():
            if (after := bisect_right(drains, (commit.ended,))) < len(drains):
                yield commit._replace(ended=drains[after][1])


def _broken_isolation(history):
    for read in history.of(Kind.READ):
        if not history.may_be_committed(read):
            yield Breach(9, UNCOMMITTED, (read,))
    writes = {(each.process, each.began): each for each in history.of(Kind.WRITTEN)}
    for read in history.of(Kind.READ_BACK):
        if (write := writes[read.process, read.began]).version != read.version:
            yield Breach(9, NOT_READ_BACK, (read, write))


def _stale_reads(history, outages, is_timed):
    own = _grouped(history.of(*_RETURNED), lambda each: (each.key, each.process), Floor)
    returned, delivered, committed = (
        _grouped(some, lambda each: each.key, Floor)
        for some in (history.of(Kind.COMMITTED), history.deliveries(), history.commits())
    )
    trouble = _grouped(history.of(Kind.TROUBLE), lambda each: each.process, lambda some: Spans(_spans(some)))
    delays = Spans(
        [(began, ended + RECOVERY) for began, ended in [*outages, *_spans(history.of(Kind.TROUBLE))]]
        + _spans(history.of(Kind.STALL))
    )
    for read in history.of(Kind.READ):
        heard_by, due_by = read.began - MAX_STALENESS * read.has_local_tier, read.began - MAX_STALENESS
        if missed := own[read.key, read.process].above(read.version, read.began):
            yield Breach(9, OWN_COMMIT, (read, missed))
        elif was_cut_off(read, trouble):
            continue
        elif missed := returned[read.key].above(read.version, heard_by):
            yield Breach(9, OTHERS_COMMIT, (read, missed))
        elif missed := delivered[read.key].above(read.version, heard_by):
            yield Breach(9, LOST, (read, missed))
        elif (
            is_timed
            and (missed := committed[read.key].above(read.version, due_by))
            and not delays.touch(due_by, read.began)
        ):
            yield Breach(9, LATE, (read, missed))


def breaches(events, outages, is_timed):
    """`outages` are the spans of time in which the cache's server was away.

    A busy machine can delay every poller. So only with `is_timed` does `max_staleness` count from an outside
    or crashed writer's commit. It always counts from the moment when the outbox was found empty.
    """
    history = _History(events)
    return [*_broken_isolation(history), *_stale_reads(history, outages, is_timed)]
