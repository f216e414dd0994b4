"""What this scenario records, in the format of `tests.chaos.history`.

A row's version is the time of its write in nanoseconds, and only grows. So no two writes share a version,
even if one is rolled back.
"""

import time
from enum import IntEnum

from tests.chaos.history import Event

ROWS, GROUPS = 12, 4


class Kind(IntEnum):
    READ = 0
    LOAD = 1
    WRITTEN = 2
    """In a transaction that is still open."""
    READ_BACK = 3
    """A cached read in that transaction. It has the same `began` as the write."""
    COMMITTING = 4
    """Recorded first, since a commit may succeed even if its process is killed before it returns."""
    COMMITTED = 5
    COMMITTED_CUT_OFF = 6
    """It returned, but the process may not have reached the cache's server."""
    COMMITTED_OUTSIDE = 7
    CRASHED = 8
    """It was committed, and its process was killed before the invalidation."""
    ROLLED_BACK = 9
    DRAINED = 10
    """The outbox was empty at some moment of this span."""
    TROUBLE = 11
    """The process couldn't reach the cache's server."""
    STALL = 12
    """The process got no time on a core."""


def record(recorder, process, kind, began, key=0, version=0, scope=0, *more):
    recorder.write(Event(kind, scope, key, version, process, began, time.monotonic(), *more))
