"""The checker excuses a second load for a stalled fill only in the case that the guarantees describe."""

import pytest

from tests.chaos.checker import breaches
from tests.chaos.history import Event, Kind, Scope


def call(process, began, ended, scope=Scope.ROW):
    """A call whose load takes its first second."""
    load = Event(Kind.LOAD, scope, 1, 0, process, began, began + 1, process, began)
    return [load, Event(Kind.READ, scope, 1, 0, process, began, ended, process, began)]


STALLED = call(1, 0, 10)
INVALIDATION = [Event(Kind.DELIVERED, Scope.ROW, 1, 0, 2, 2, 3)]
TWO_LOADS = call(2, 4, 6) + call(2, 11, 13)


@pytest.mark.parametrize(
    ("events", "fills_in_steps", "needless"),
    [
        pytest.param(STALLED + INVALIDATION, True, [], id="the documented case"),
        pytest.param(STALLED + INVALIDATION, False, [11], id="fills are atomic"),
        pytest.param(STALLED, True, [4, 11], id="nothing was invalidated"),
        pytest.param(STALLED[1:] + INVALIDATION, True, [11], id="the slow call loaded nothing"),
        pytest.param(call(1, 0, 10, Scope.PAGE) + INVALIDATION, True, [11], id="it loaded another entry"),
        pytest.param(call(1, 0, 4.5) + INVALIDATION, True, [11], id="it ended before the next fill"),
        pytest.param(call(1, 0, 20) + INVALIDATION + call(2, 14, 16), True, [14], id="it costs one load"),
    ],
)
def test_a_stalled_fill(events, fills_in_steps, needless):
    found = breaches(events + TWO_LOADS, [], None, fills_in_steps)
    assert [(breach.promise, breach.evidence[1].began) for breach in found] == [(1, at) for at in needless]
