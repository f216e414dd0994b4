"""The type handlers for the standard library."""

import ipaddress
import pathlib
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from fractions import Fraction
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

from cachelayer.serialization.types import TypeHandler, Unsupported, add_handler

_FACTORIES = {f and f.__name__: f for f in (None, list, set, dict, tuple, int, float, str, bool, Counter)}


def _add(
    cls: type, split: Callable[[Any], list[Any]], build: Callable[[list[Any]], Any], **more: Any
) -> None:
    add_handler(cls, TypeHandler(cls.__name__, split, build, **more))


def _add_as_text(cls: type) -> None:
    _add(cls, lambda value: [str(value)], lambda parts: cls(parts[0]), scalar=True)


def _split_zone(zone: tzinfo | None) -> list[Any]:
    if zone is None:
        return []
    if zone is UTC:
        return ["utc"]
    if type(zone) is ZoneInfo and zone.key:
        return ["zoneinfo", zone.key]
    if type(zone) is timezone:
        offset = zone.utcoffset(None)
        name = zone.tzname(None)
        return ["fixed", offset.total_seconds(), *([] if name == timezone(offset).tzname(None) else [name])]
    if type(zone) is getattr(sys.modules.get("pydantic_core"), "TzInfo", None):
        return ["pydantic", (zone.utcoffset(None) or timedelta()).total_seconds()]
    raise Unsupported(f"has a {type(zone).__name__} time zone (zoneinfo.ZoneInfo and datetime.timezone work)")


_ZONES: dict[str, Callable[..., tzinfo]] = {
    "utc": lambda: UTC,
    "zoneinfo": ZoneInfo,
    "fixed": lambda seconds, *name: timezone(timedelta(seconds=seconds), *name),
    "pydantic": lambda seconds: sys.modules["pydantic_core"].TzInfo(seconds),
}


def _add_clock_type(cls: Any) -> None:
    def split(value: Any) -> list[Any]:
        if (value.tzinfo is None or value.tzinfo is UTC) and not value.fold:  # "+00:00" parses to UTC itself.
            return [value.isoformat()]
        return [value.replace(tzinfo=None).isoformat(), value.fold, *_split_zone(value.tzinfo)]

    def build(parts: list[Any]) -> Any:
        value = cls.fromisoformat(parts[0])
        if len(parts) == 1:
            return value
        return value.replace(fold=parts[1], tzinfo=_ZONES[parts[2]](*parts[3:]) if parts[2:] else None)

    _add(cls, split, build, scalar=True)


def _split_defaultdict(value: defaultdict[Any, Any]) -> list[Any]:
    for name, factory in _FACTORIES.items():
        if value.default_factory is factory:
            return [dict(value), name]
    raise Unsupported("is a defaultdict whose factory is not a built-in type")


def add_standard_types() -> None:
    _add(tuple, list, tuple, immutable=True)
    _add(frozenset, list, frozenset, immutable=True)
    _add(set, list, set)
    _add(bytearray, lambda v: [bytes(v)], lambda p: bytearray(memoryview(p[0])))
    _add(deque, lambda v: [*v, v.maxlen], lambda p: deque(p[:-1], p[-1]))
    _add(OrderedDict, lambda v: [dict(v)], lambda p: OrderedDict(p[0]), labels=(".items()",))
    _add(Counter, lambda v: [dict(v)], lambda p: Counter(p[0]), labels=(".items()",))
    _add(defaultdict, _split_defaultdict, lambda p: defaultdict(_FACTORIES[p[1]], p[0]), labels=(".items()",))

    _add(int, lambda v: [hex(v)], lambda p: int(p[0], 16), scalar=True)  # Only those beyond 64 bits.
    _add(complex, lambda v: [v.real, v.imag], lambda p: complex(*p), scalar=True)
    _add(Fraction, lambda v: [v.numerator, v.denominator], lambda p: Fraction(p[0], p[1]), scalar=True)
    _add(range, lambda v: [v.start, v.stop, v.step], lambda p: range(*p), scalar=True)
    _add(UUID, lambda v: [v.bytes], lambda p: UUID(bytes=p[0]), scalar=True)
    _add(date, lambda v: [v.toordinal()], lambda p: date.fromordinal(p[0]), scalar=True)
    _add(timedelta, lambda v: [v.days, v.seconds, v.microseconds], lambda p: timedelta(*p), scalar=True)
    _add_clock_type(datetime)
    _add_clock_type(time)
    for cls in (
        Decimal,
        pathlib.PurePosixPath,
        pathlib.PureWindowsPath,
        type(pathlib.Path()),
        ipaddress.IPv4Address,
        ipaddress.IPv6Address,
        ipaddress.IPv4Interface,
        ipaddress.IPv6Interface,
        ipaddress.IPv4Network,
        ipaddress.IPv6Network,
    ):
        _add_as_text(cls)
