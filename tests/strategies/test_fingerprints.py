"""Promise 4: functions that can give different results never share a value, and the same function does."""

import functools
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import fastapi
import pytest
import sqlalchemy
from django.utils.functional import SimpleLazyObject

from cachelayer import ConfigError
from tests.support.factories import CHANGEABLE, FIXED, Scale, make

KINDS = [*FIXED, *CHANGEABLE]


@pytest.fixture
def cache(open_cache):
    return open_cache("memory://")


@pytest.mark.parametrize("options", [{}, {"name": "one name"}])
@pytest.mark.parametrize("kind", KINDS)
def test_functions_of_one_factory_keep_their_own_values(cache, kind, options):
    assert [make(cache, kind, n, **options)(100) for n in (2, 3)] == [200, 300]


@pytest.mark.parametrize("kind", FIXED)
def test_the_same_function_made_again_shares_its_values(cache, kind):
    assert [make(cache, kind, 2)(100) for _ in range(2)] == [200, 200]
    assert cache.stats().loads == 1


@pytest.mark.parametrize("kind", CHANGEABLE)
def test_equal_objects_that_could_come_to_differ_need_a_name(cache, kind):
    make(cache, kind, 2)
    with pytest.raises(ConfigError, match="name="):
        make(cache, kind, 2)
    assert [make(cache, kind, 2, name="same")(100) for _ in range(2)] == [200, 200]
    assert cache.stats().loads == 1


def test_across_processes(shared_redis):
    program = """
import json, sys
from cachelayer import Cache
from tests.support.factories import CHANGEABLE, FIXED, make
results = {}
for kind in FIXED | CHANGEABLE:
    with Cache(sys.argv[1], namespace=f"factory-{len(results)}") as cache:
        results[kind] = make(cache, kind, int(sys.argv[2]))(100), cache.stats().loads
print(json.dumps(results))
"""
    for seed, (n, loads) in enumerate([(2, 1), (3, 1), (2, 0)]):
        printed = subprocess.check_output(
            [sys.executable, "-c", program, shared_redis.url, str(n)],
            cwd=Path(__file__).parents[2],
            env={**os.environ, "PYTHONHASHSEED": str(seed)},
        )
        assert json.loads(printed) == {kind: [100 * n, loads] for kind in KINDS}


@pytest.mark.parametrize(
    "keep", [lambda n: lambda number, n=n: number // n, lambda n: lambda number: number // n]
)
def test_what_a_key_function_holds(cache, keep):
    def echo(number):
        return number

    tens, ones = (cache.cached(60, key=keep(n))(echo) for n in (10, 1))
    assert (tens(70), ones(7)) == (70, 7)


@pytest.mark.parametrize(
    "tags", [lambda tag: lambda tag=tag: [tag], lambda tag: functools.partial(lambda tag: [tag], tag)]
)
def test_what_a_tags_function_holds(cache, tags):
    first, second = (cache.cached(60, tags=tags(tag))(lambda: 1) for tag in "ab")
    first(), second()
    cache.invalidate_tags("b")
    assert (bool(first.explain().local_ttl), bool(second.explain().local_ttl)) == (True, False)


def test_what_a_when_function_holds(cache):
    lenient, strict = (cache.cached(60, when=lambda r, least=n: r >= least)(lambda: 1) for n in (0, 5))
    lenient(), strict()
    assert cache.stats().loads == 2


def test_helpers_that_differ_only_in_their_module(cache):
    def helper_of(module, rate):
        namespace = {"__name__": module, "RATE": rate}
        exec("def rate(): return RATE", namespace)
        return namespace["rate"]

    def make(helper):
        return cache.cached(60)(lambda: helper())

    assert [make(helper_of(module, rate))() for module, rate in [("north", 2), ("south", 3)]] == [2, 3]


def test_a_variable_that_is_named_like_the_wrapped_function(cache):
    def scaled(factor):
        return lambda function: functools.wraps(function)(lambda: factor * function())

    def factor():
        return 100

    assert [cache.cached(60)(scaled(n)(factor))() for n in (2, 3)] == [200, 300]


def test_an_attribute_that_is_set_after_decoration_is_refused(cache):
    def make(n):
        @cache.cached(60)
        def function():
            return function.factor

        function.factor = n
        return function

    assert make(2)() == 2
    with pytest.raises(ConfigError, match="'function'"):
        make(3)


@pytest.mark.parametrize("opaque", [threading.Lock, object, lambda: sqlalchemy.Column("name")])
def test_a_librarys_objects_are_refused_wherever_they_are(cache, opaque):
    def make(connection):
        return cache.cached(60, ignore=["db"])(lambda db=connection: 1)

    make(first := opaque()), make(first)
    with pytest.raises(ConfigError, match="'db'"):
        make(opaque())


def test_usual_defaults_do_not_stop_a_factory_from_running_twice(cache):
    unset = object()

    def make():
        page, db = fastapi.Query(1), fastapi.Depends(dict)

        @cache.cached(60, ignore=["db"])
        def function(a=unset, b=[], page=page, db=db):  # noqa: B006
            return function.stats().loads

        return function

    make()(), make()()
    assert cache.stats().loads == 1


def test_a_function_that_is_decorated_again_keeps_its_values(open_cache):
    calls = []
    for _ in range(2):
        open_cache("memory://again").cached(60)(lambda: calls.append(1))()
    assert calls == [1]


@pytest.mark.parametrize("options", [{}, {"name": "one name"}])
@pytest.mark.parametrize(
    ("captured", "read", "change"),
    [
        (lambda: {"rate": 2}, lambda held: held["rate"], lambda held: held.update(rate=3)),
        (lambda: [2], lambda held: held[-1], lambda held: held.append(3)),
        (lambda: Scale(2), lambda held: held.factor, lambda held: setattr(held, "factor", 3)),
    ],
)
def test_a_second_decoration_sees_that_a_captured_object_changed(cache, captured, read, change, options):
    def make(held):
        return cache.cached(60, **options)(lambda number: number * read(held))

    held = captured()
    assert [make(held)(100), make(held)(100), cache.stats().loads] == [200, 200, 1]
    change(held)
    assert make(held)(100) == 300


def test_a_list_that_is_appended_to_and_read_counts_by_its_items(cache):
    def make(rates):
        return cache.cached(60)(lambda: rates.append(0) or (lambda: max(rates))())

    rates = [2]
    assert make(rates)() == 2
    rates.append(3)
    assert make(rates)() == 3


def test_awkward_objects_can_be_captured(cache):
    lazy, cycle, chain = SimpleLazyObject(lambda: pytest.fail("woken")), Scale(None), None
    cycle.factor = [cycle]
    for _ in range(5000):
        chain = Scale(chain)
    assert cache.cached(60)(lambda: len([lazy, cycle, chain]))() == 3
