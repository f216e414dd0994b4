"""`scope=` separates values, and an invalidation reaches every scope."""

import functools
from contextvars import ContextVar

import pytest

from cachelayer import WriteThrough
from cachelayer_conformance.faces import table

tenant = ContextVar("tenant")


def as_tenant(name, function, *args):
    token = tenant.set(name)
    try:
        return function(*args)
    finally:
        tenant.reset(token)


def _passing_on(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs))


def _reader(cache, kind, origin):
    """Return a function of an id, and the function that invalidates one."""

    def read(number):
        return tenant.get(), origin.read()

    if kind == "batch":
        batch = cache.cached_batch(60)(lambda ids: {number: read(number) for number in ids})
        return lambda number: batch([number])[number], batch.invalidate
    if kind == "by key":
        return lambda number: cache.get_or_load(number, lambda: read(number), 60), cache.delete
    if kind == "table":
        rows = table(WriteThrough, cache, "rows", load=read, save=lambda k, v: 0, delete=lambda k: 0, ttl=60)
        return rows.get, rows.delete
    function = cache.cached(60)(_passing_on(read) if kind == "stacked" else read)
    return function, function.invalidate


@pytest.mark.parametrize("kind", ["function", "stacked", "batch", "by key", "table"])
@pytest.mark.parametrize("local_entries", [0, 100])
def test_each_scope_has_its_value_and_an_invalidation_reaches_all(connect, url, origin, kind, local_entries):
    read, invalidate = _reader(connect(url, scope=tenant.get, local_entries=local_entries), kind, origin)
    tenants = ["north", "south", None, 1, True]
    for _ in range(2):
        assert repr([as_tenant(name, read, 7) for name in tenants]) == repr([(t, "old") for t in tenants])
    assert origin.loads == len(tenants)
    origin.value = "new"
    assert as_tenant("north", invalidate, 7)
    assert [as_tenant(name, read, 7)[1] for name in tenants] == ["new"] * len(tenants)


def test_a_set_leaves_other_scopes_alone(connect, url):
    cache, reader = connect(url, scope=tenant.get), connect(url, scope=tenant.get, local_entries=0)
    as_tenant("north", cache.set, "logo", "bear", 60)
    as_tenant("south", cache.set_many, {"logo": "penguin"}, 60)
    for each in (cache, reader):
        assert [as_tenant(name, each.get, "logo") for name in ("north", "south", "west")] == [
            "bear",
            "penguin",
            None,
        ]
        assert as_tenant("south", each.get_many, ["logo"]) == {"logo": "penguin"}
    connect(url).delete("logo")  # As an operator's tool does, which knows no scope.
    assert as_tenant("north", reader.get, "logo") is None
