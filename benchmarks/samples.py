"""The values and arguments that are timed."""

from dataclasses import dataclass
from datetime import UTC, datetime

import pydantic


@dataclass(frozen=True)
class Query:
    agency: int
    tab: str


@dataclass
class Row:
    id: int
    name: str
    price: float
    updated: datetime


class RowModel(pydantic.BaseModel):
    id: int
    name: str
    price: float
    updated: datetime


def rows(make, count):
    return [
        make(id=n, name=f"item {n}", price=n / 4, updated=datetime(2030, 1, 1 + n % 28, tzinfo=UTC))
        for n in range(count)
    ]


def plain_rows(count):
    return [{"id": n, "name": f"item {n}", "price": n / 4, "stocked": n % 2 == 0} for n in range(count)]


SMALL = {
    "id": 7,
    "name": "Harbour Authority",
    "tabs": ["home", "budget"],
    "address": {"city": "Oslo", "zip": "0150"},
}
LARGER = {
    "10 kB of text": "x" * 10_000,
    "1 MB of text": "x" * 1_000_000,
    "10 kB of dict rows": plain_rows(230),
    "1 MB of dict rows": plain_rows(21_000),
    "100 dataclasses": rows(Row, 100),
    "100 pydantic models": rows(RowModel, 100),
}
