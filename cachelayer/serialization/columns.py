"""A list of like rows, seen as columns: a whole column is checked, stored or weighed at C speed."""

from collections import deque
from itertools import chain, repeat
from operator import setitem
from typing import Any

from cachelayer.serialization.types import TypeHandler, handler_for

_FEWEST_ROWS = 8


def as_columns(rows: list[Any]) -> tuple[list[str] | TypeHandler, list[list[Any]]] | None:
    """Split dicts with the same keys, or objects of one type. Return the keys or handler, and the columns."""
    if len(rows) < _FEWEST_ROWS or len(set(map(type, rows))) > 1:
        return None
    cls = type(rows[0])
    layout: list[str] | TypeHandler | None
    if cls is dict:
        layout, keys = list(rows[0]), list(chain.from_iterable(rows))
        width = len(layout)
        if len(keys) != width * len(rows) or set(map(type, keys)) != {str} or keys != layout * len(rows):
            return None
        cells = list(chain.from_iterable(map(dict.values, rows)))
    elif cls not in (set, frozenset) and (layout := handler_for(cls)):
        parts = list(map(layout.split, rows))
        width = len(parts[0])
        if not width or len(set(map(len, parts))) > 1:
            return None
        cells = list(chain.from_iterable(parts))
    else:
        return None
    return layout, [cells[index::width] for index in range(width)]


def as_rows(parts: list[Any]) -> list[Any]:
    """The way back, from the keys or handler followed by the columns."""
    layout, *columns = parts
    if isinstance(layout, TypeHandler):
        return list(map(layout.build, map(list, zip(*columns, strict=True))))
    rows = list(map(dict.copy, repeat(dict.fromkeys(layout), min(map(len, columns)))))
    for key, column in zip(layout, columns, strict=True):
        deque(map(setitem, rows, repeat(key), column), 0)
    return rows
