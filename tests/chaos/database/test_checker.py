"""The checker reports each kind of breach of promise 9, and excuses only what the promise does."""

import pytest

from tests.chaos.database.checker import (
    LATE,
    LOST,
    NOT_READ_BACK,
    OTHERS_COMMIT,
    OWN_COMMIT,
    UNCOMMITTED,
    breaches,
)
from tests.chaos.database.history import Kind
from tests.chaos.history import MAX_STALENESS, Event

WRITER, READER, OLD, NEW = 1, 2, 0, 7
SOON, LATER = 10 + MAX_STALENESS / 2, 10 + MAX_STALENESS * 2


def event(kind, began, ended, process=WRITER, version=NEW, key=1):
    return [Event(kind, 0, key, version, process, began, ended)]


def commit(kind):
    """It is over at 10."""
    return event(Kind.COMMITTING, 9, 9) + event(kind, 9, 10)


def read(at, version=OLD, process=READER, has_local_tier=True, loaded_by=3, key=1):
    return [Event(Kind.READ, 0, key, version, process, at, at + 0.01, loaded_by, 8, has_local_tier)]


TRACKED, OUTSIDE, CRASHED = map(commit, (Kind.COMMITTED, Kind.COMMITTED_OUTSIDE, Kind.CRASHED))
CUT_OFF, IN_DOUBT = commit(Kind.COMMITTED_CUT_OFF), event(Kind.COMMITTING, 9, 9)
WRITTEN, DRAINED = event(Kind.WRITTEN, 8, 8.1), event(Kind.DRAINED, 10.01, 10.02)
TROUBLE = event(Kind.TROUBLE, 7, 11, READER)

# Each has the breach that is expected, without and with timing.
CASES = {
    "fresh": (TRACKED + read(SOON, NEW) + read(SOON, NEW, WRITER), None, None),
    "another row": (TRACKED + read(LATER, key=2), None, None),
    "own commit": (TRACKED + read(10.001, process=WRITER), OWN_COMMIT, OWN_COMMIT),
    "own commit in an outage": (CUT_OFF + read(SOON, process=WRITER), OWN_COMMIT, OWN_COMMIT),
    "during the commit": (TRACKED + read(9.5, process=WRITER) + read(9.5, NEW), None, None),
    "a local copy for a moment": (TRACKED + read(SOON), None, None),
    "a local copy for too long": (TRACKED + read(LATER), OTHERS_COMMIT, OTHERS_COMMIT),
    "no local tier": (TRACKED + read(SOON, has_local_tier=False), OTHERS_COMMIT, OTHERS_COMMIT),
    "its own load while cut off": (TRACKED + TROUBLE + read(LATER, loaded_by=READER), None, None),
    "another's load while cut off": (TRACKED + TROUBLE + read(LATER), OTHERS_COMMIT, OTHERS_COMMIT),
    "outside, in time": (OUTSIDE + read(SOON, has_local_tier=False), None, None),
    "outside, late": (OUTSIDE + read(LATER), None, LATE),
    "outside, in a stall": (OUTSIDE + event(Kind.STALL, 10, LATER) + read(LATER), None, None),
    "outside, after a stall": (OUTSIDE + event(Kind.STALL, 10, 11) + read(12), None, LATE),
    "outside, lost": (OUTSIDE + DRAINED + read(LATER), LOST, LOST),
    "drained before the commit": (OUTSIDE + event(Kind.DRAINED, 9.9, 10.1) + read(LATER), None, LATE),
    "crashed, late": (CRASHED + read(LATER), None, LATE),
    "crashed, lost": (CRASHED + DRAINED + read(LATER), LOST, LOST),
    "cut off, lost": (CUT_OFF + DRAINED + read(LATER), LOST, LOST),
    "killed, perhaps before the commit": (IN_DOUBT + DRAINED + read(LATER), None, None),
    "killed, and seen to have committed": (IN_DOUBT + read(9.9, NEW) + DRAINED + read(LATER), LOST, LOST),
    "before the commit": (TRACKED + read(8.5, NEW), UNCOMMITTED, UNCOMMITTED),
    "rolled back": (WRITTEN + read(LATER, NEW) + read(20), UNCOMMITTED, UNCOMMITTED),
    "read back": (WRITTEN + event(Kind.READ_BACK, 8, 8.2), None, None),
    "not read back": (WRITTEN + event(Kind.READ_BACK, 8, 8.2, version=OLD), NOT_READ_BACK, NOT_READ_BACK),
}


@pytest.mark.parametrize(("events", "untimed", "timed"), CASES.values(), ids=CASES)
def test_a_history(events, untimed, timed):
    for is_timed, expected in ((False, untimed), (True, timed)):
        assert [each.what for each in breaches(events, [], is_timed)] == ([expected] if expected else [])


@pytest.mark.parametrize(("at", "expected"), [(LATER, []), (12.5, []), (14, [LATE])])
def test_an_outage_only_postpones_the_deadline(at, expected):
    assert [each.what for each in breaches(OUTSIDE + read(at), [(9, 12)], is_timed=True)] == expected
