"""For the tests of programs that use cachelayer."""

from collections.abc import Iterator
from contextlib import contextmanager

from cachelayer.cache import Cache
from cachelayer.units import Duration, to_seconds

__all__ = ["Clock", "disabled"]


class Clock:
    """Stands still until it is advanced. It rules `memory://`, and no server."""

    def __init__(self) -> None:
        self.now = 1000.0

    def __call__(self) -> float:
        return self.now

    def advance(self, duration: Duration) -> None:
        self.now += to_seconds(duration, "duration") if duration else 0

    @contextmanager
    def as_default(self) -> Iterator["Clock"]:
        """Give this clock to every cache that is made in the block, such as by importing the app."""
        before, Cache._default_clock = Cache._default_clock, [self]
        try:
            yield self
        finally:
            Cache._default_clock = before


@contextmanager
def disabled(cache: Cache) -> Iterator[None]:
    """In the block, and in all threads, every call runs its function and nothing is stored."""
    engine = cache._engine

    def count(change: int) -> None:
        with engine.lock:
            engine.pauses += change
            engine.switch(engine.settings.enabled and not engine.pauses)

    count(1)
    try:
        yield
    finally:
        count(-1)
