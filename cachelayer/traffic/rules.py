"""The rules of a rate limit, as people write them."""

import re
from math import gcd

from cachelayer.backend.traffic import SECOND, Algorithm, Quota
from cachelayer.errors import ConfigError
from cachelayer.units import to_positive, to_seconds

_RATE = re.compile(r" *([\d_]+) *(?:/|per ) *(\d[\w. ]*[A-Za-z]|[A-Za-z]+) *")
_MAX_COUNT, _MAX_LOGGED = 10**12, 100_000
_SHORTEST_PERIOD = 1000


def read_rate(rate: object) -> tuple[int, int]:
    """The count, and the period in microseconds."""
    match = _RATE.fullmatch(rate[:64]) if isinstance(rate, str) else None
    try:
        if match:
            count, span = to_positive(match[1], "rate"), match[2] if match[2][0].isdigit() else f"1{match[2]}"
            if (
                period := round(to_seconds(span, "rate") * SECOND)
            ) >= _SHORTEST_PERIOD and count <= _MAX_COUNT:
                return count, period
    except ConfigError:
        pass
    raise ConfigError(
        f"{rate!r:.60} is not a rate: give a whole number above zero and a period, "
        "such as '20/s', '300/min', '5/10m' or '1000 per 30 days'"
    )


class Rule:
    _algorithm: Algorithm

    def __init__(self, rate: str) -> None:
        self._count, self._period = read_rate(rate)
        self._capacity, self._text = self._count, f"{type(self).__name__}({rate!r})"

    def _hold(self, capacity: int | None, option: str) -> None:
        if capacity is not None:
            self._capacity = min(to_positive(capacity, option), _MAX_COUNT)
            self._text = f"{self._text[:-1]}, {option}={capacity})"
        common = gcd(self._count, self._period)  # Keeps the products within what Lua's numbers hold exactly.
        self._count, self._period = self._count // common, self._period // common

    def quota(self, place: str) -> Quota:
        """A rule that is changed starts afresh, as the old state would mean something else."""
        terms = self._algorithm, self._count, self._period, self._capacity
        return Quota("{}:{:d}.{:x}.{:x}.{:x}:".format(place, *terms), *terms)

    def __repr__(self) -> str:
        return self._text


class TokenBucket(Rule):
    """Allows `burst` at once, by default the rate's count, and refills steadily."""

    _algorithm = Algorithm.TOKEN_BUCKET

    def __init__(self, rate: str, burst: int | None = None) -> None:
        super().__init__(rate)
        self._hold(burst, "burst")


class LeakyBucket(Rule):
    """Delays hits to a steady rate. It holds `capacity`, the one now passing included, and no more."""

    _algorithm = Algorithm.LEAKY_BUCKET

    def __init__(self, rate: str, capacity: int | None = None) -> None:
        super().__init__(rate)
        self._hold(capacity, "capacity")


class FixedWindow(Rule):
    """Counts anew in each period since the Unix epoch, so twice the count can pass around a boundary."""

    _algorithm = Algorithm.FIXED_WINDOW


class SlidingWindow(Rule):
    """Counts this window, and the part of the last that is still within one period."""

    _algorithm = Algorithm.SLIDING_WINDOW


class SlidingLog(Rule):
    """Exact for any span of one period, by remembering each hit."""

    _algorithm = Algorithm.SLIDING_LOG

    def __init__(self, rate: str) -> None:
        super().__init__(rate)
        if self._count > _MAX_LOGGED:
            raise ConfigError(f"a SlidingLog holds up to {_MAX_LOGGED:,} hits: use a SlidingWindow for more")
