"""Generated values, and a description of a value that shares no code with the product."""

import dataclasses
from collections import OrderedDict, deque
from copy import deepcopy
from datetime import UTC, timedelta, timezone
from zoneinfo import ZoneInfo

import pydantic
from hypothesis import strategies as st

from tests.support.models import Access, Box, Colour, Crate, Frozen, Level, Model, Pair, Slotted, Word

zones = st.sampled_from([None, UTC, ZoneInfo("Europe/Paris"), timezone(timedelta(hours=-3), "Atlantic")])
look_alikes = st.sampled_from(
    [0, 1, True, False, 1.0, 0.0, -0.0, "", "1", "Bob", "tuple", b"", b"1", None, Level.LOW, Word.BOB]
)
leaves = st.one_of(
    look_alikes,
    st.integers(),
    st.integers(min_value=2**63 - 2, max_value=2**200),
    st.floats(allow_nan=False),
    st.text(st.characters(), max_size=5),
    st.binary(max_size=5),
    st.decimals(allow_nan=False),
    st.fractions(),
    st.uuids(),
    st.dates(),
    st.datetimes(timezones=zones),
    st.times(timezones=zones),
    st.timedeltas(),
    st.sampled_from([*Colour, Access.READ | Access.WRITE]),
)


def _hashable(inner):
    few = st.lists(inner, max_size=3)
    return few.map(tuple) | few.map(frozenset) | inner.map(Frozen)


def _any(inner, keys):
    few, mappings = st.lists(inner, max_size=3), st.dictionaries(keys, inner, max_size=3)
    return st.one_of(
        few,
        few.map(tuple),
        few.map(deque),
        mappings,
        mappings.map(OrderedDict),
        st.sets(keys, max_size=3),
        *(inner.map(cls) for cls in (Box, Crate, Frozen, Slotted)),
        st.builds(Pair, inner, inner),
        st.builds(Model, content=inner),
    )


def values_of(leaves, size):
    keys = st.recursive(leaves, _hashable, max_leaves=3)
    return st.recursive(
        leaves | st.binary(max_size=1).map(bytearray), lambda inner: _any(inner, keys), max_leaves=size
    )


values = values_of(leaves, 12)
# Long lists of rows that are alike, or nearly so.
tables = st.builds(
    lambda row, cells, odd: [row(deepcopy(cell)) for cell in cells * 8] + odd,
    st.sampled_from(
        [lambda cell: cell, lambda cell: {"a": 1, "Bob": cell}, lambda cell: (cell, []), Box, Frozen]
    ),
    st.lists(values_of(leaves, 4), min_size=1, max_size=2),
    st.sampled_from([[], [], [{"Bob": 1, "a": 1}], [{"a": 1, Word.BOB: 1}], [{"a": 1}], [(1,)]]),
)
similar_values = values_of(look_alikes, 2)


def children(value):
    if isinstance(value, dict):
        return [part for item in value.items() for part in item]
    if isinstance(value, list | tuple | deque | set | frozenset):
        return list(value)
    if isinstance(value, pydantic.BaseModel):
        return [vars(value), value.model_fields_set, value.model_extra, value.__pydantic_private__]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return None


def describe(value):
    """Equal only for values with the same content and the same types throughout."""
    parts = children(value)
    if parts is None:
        return f"{type(value)} {value!r}"
    described = list(map(describe, parts))
    return f"{type(value)} {sorted(described) if isinstance(value, set | frozenset) else described}"


def mutable_parts(value):
    own = [value] if isinstance(value, list | dict | set | deque | bytearray | Box | Crate | Model) else []
    return own + [part for child in children(value) or () for part in mutable_parts(child)]
