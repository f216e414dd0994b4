"""Durations and sizes, as people type them."""

import re
from datetime import timedelta
from functools import lru_cache

from cachelayer.errors import ConfigError

Duration = float | timedelta | str

_DAY = 86_400
MAX_SECONDS = 3650 * _DAY
_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_PART = re.compile(_NUMBER + r" *([A-Za-z]+) *")
_SECONDS = {
    unit: seconds
    for seconds, units in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        _DAY: "d day days",
        7 * _DAY: "w week weeks",
    }.items()
    for unit in units.split()
}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmg", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}


def to_seconds(duration: object, option: str) -> float:
    """Read seconds, a timedelta, or text such as "1h30m"."""
    seconds: float | None = None
    if isinstance(duration, str):
        seconds = _parse_duration(duration) if len(duration) < 64 else None
    elif isinstance(duration, int | float) and not isinstance(duration, bool):
        seconds = duration
    elif isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    if seconds is None:
        raise ConfigError(
            f"{option}={duration!r:.60} is not a duration: give seconds, a timedelta, "
            "or text such as '500ms', '10m' (minutes), '1h30m' or '7d'"
        )
    if not 0 < seconds <= MAX_SECONDS:
        raise ConfigError(f"{option}={duration!r:.60} must be above zero and at most ten years")
    return float(seconds)


@lru_cache(256)
def _parse_duration(text: str) -> float | None:
    text = text.strip()
    if re.fullmatch("-?" + _NUMBER, text):
        return float(text)
    parts = _PART.findall(text)
    # A capital M could be minutes or months.
    if not parts or _PART.sub("", text) or any(u == "M" or u.lower() not in _SECONDS for _, u in parts):
        return None
    return sum(float(number) * _SECONDS[unit.lower()] for number, unit in parts)


def to_bytes(size: object, option: str) -> int:
    """Read a number of bytes, or text such as "64MiB"."""
    match = re.fullmatch(_NUMBER + " *([a-z]*)", str(size).strip().lower().replace("_", "")[:64])
    if match and match[2] in _BYTES and (count := int(float(match[1]) * _BYTES[match[2]])):
        return count
    raise ConfigError(f"{option}={size!r:.60} is not a size above zero: give bytes, or text such as '64MiB'")


def to_count(count: object, option: str) -> int:
    """Read a whole number, zero or more."""
    if re.fullmatch(r"\d(_?\d){0,17}", str(count).strip()):
        return int(str(count))
    raise ConfigError(f"{option}={count!r:.60} must be a whole number, zero or more")


def to_positive(count: object, option: str) -> int:
    if (number := to_count(count, option)) == 0:
        raise ConfigError(f"{option} must be at least 1")
    return number


def to_fraction(fraction: object, option: str) -> float:
    """Read a number from 0 up to 1, or a percentage such as "80%"."""
    if isinstance(fraction, float) and 0 <= fraction < 1:
        return fraction
    match = re.fullmatch(_NUMBER + " *(%?)", str(fraction).strip()[:64])
    if match and (number := float(match[1]) / (100 if match[2] else 1)) < 1:
        return number
    raise ConfigError(f"{option}={fraction!r:.60} must be a fraction below 1, such as 0.8 or '80%'")


def to_shards(shards: object) -> int:
    if type(shards) is int and 1 <= shards <= 64:
        return shards
    raise ConfigError(f"shards={shards!r:.60} must be a whole number from 1 to 64")
