"""The options of `cached`, and what the decorated function looks like."""

import inspect
import pickle
import typing

import pytest

from cachelayer import Cache, ConfigError, UncacheableArgument
from tests.support.models import Box, Session

module_cache = Cache("memory://")


@module_cache.cached("10m", tags=["agency:{agency_id}", "{{all}}"], ignore=["db"])
def agency(db: "Session", agency_id: int, tab: str = "home") -> Box:
    """The documentation."""
    return Box(agency_id)


def test_the_function_still_looks_like_itself():
    assert inspect.signature(agency) == inspect.signature(agency.__wrapped__)
    assert typing.get_type_hints(agency)["db"] is Session
    assert (agency.__name__, agency.__doc__) == ("agency", "The documentation.")
    assert pickle.loads(pickle.dumps(agency)) is agency


def test_explain():
    before = agency.explain(agency_id=7)
    assert (before.function, before.ignored) == ("tests.strategies.test_decorator.agency", ("db",))
    assert (before.arguments, before.tags) == ({"agency_id": 7, "tab": "home"}, ("agency:7", "{all}"))
    agency(Session(), 7)
    assert before.local_ttl is None
    assert 530 < agency.explain(agency_id=7).local_ttl <= 600
    assert agency.explain(agency_id=8).key != before.key


def test_stats_for_the_cache_and_for_each_function(cache, other):
    for each in (cache, other):
        first, second = (each.cached(60, name=name)(lambda: 1) for name in ("first", "second"))
        first(), first(), first(), second()
    first.invalidate()
    here, there = cache.stats(), other.stats()
    assert (here.loads, here.local_hits, here.functions["second"].loads) == (2, 2, 1)
    assert (there.shared_hits, there.local_entries, there.functions["first"].local_hits) == (2, 1, 2)
    assert there.functions["first"] == first.stats()
    assert there.local_bytes == second.stats().local_bytes > 0


def test_when(cache):
    echo = cache.cached(60, when=lambda result: result is not None)(lambda value: value)
    assert [echo(None), echo(None), echo(0), echo(0)] == [None, None, 0, 0]
    assert echo.stats().loads == 3


def test_ttl_from_the_result(connect, clock):
    echo = connect("memory://", clock=clock).cached(lambda result: result)(lambda value: value)
    echo("1m"), echo(5)
    clock.now += 10
    echo("1m"), echo(5)
    assert echo.stats().loads == 3
    with pytest.raises(ConfigError, match=r"ttl\(result\)=0"):
        echo(0)


@pytest.mark.parametrize(
    "tags",
    [
        ["n:{box.content}"],
        ["n:{box.content:d}", "{more[a]}"],
        lambda box: [f"n:{box.content}"],
        lambda *args, **kwargs: (f"n:{arg.content}" for arg in args),
    ],
)
def test_tags(cache, tags):
    function = cache.cached(60, tags=tags)(lambda box, **more: 1)
    function(Box(1), a=1), function(Box(2), a=1)
    cache.invalidate_tags("n:1")
    assert [bool(function.explain(Box(n), a=1).local_ttl) for n in (1, 2)] == [False, True]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ttl": None}, "every entry expires"),
        ({"ttl": "10 mni"}, "not a duration"),
        ({"ttl": lambda: 1}, "one argument"),
        ({"load_timeout": 0}, "load_timeout=0"),
        ({"when": True}, "when must be a function"),
        ({"tags": "user:{user_id}"}, "list of strings"),
        ({"tags": [7]}, "must be a string"),
        ({"tags": ["user:{userid}"]}, "did you mean 'user_id'"),
        ({"tags": ["user:{}"]}, "must name parameters"),
        ({"tags": ["user:{user_id"]}, "malformed"),
        ({"tags": ["{db.name}"], "ignore": ["db"]}, "ignored"),
        ({"tags": lambda a, b, c: []}, "can't take the arguments"),
        ({"ignore": "db"}, r"ignore=\['db'\]"),
        ({"ignore": ["dbb"]}, "did you mean 'db'"),
        ({"key": 7}, "key must be"),
        ({"key": "constant"}, "names no parameter"),
        ({"name": ""}, "name must be"),
        ({"version": Session()}, "version"),
        ({"copy": "no"}, "copy must be"),
        ({"tag": ["x"]}, "did you mean 'tags'"),
    ],
)
def test_bad_options_fail_at_decoration(options, message):
    with pytest.raises(ConfigError, match=message):
        module_cache.cached(**{"ttl": 60, **options})(lambda db, user_id: None)


def generator():
    yield


async def async_generator():
    yield


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (generator, "generator"),
        (async_generator, "generator"),
        (classmethod(len), "above"),
        (7, "parentheses"),
    ],
)
def test_what_cannot_be_decorated(function, message):
    with pytest.raises(ConfigError, match=message):
        module_cache.cached(60)(function)


@pytest.mark.parametrize("function", [lambda: 1, lambda a: 1, lambda a, b=1: 1])
def test_forgotten_parentheses(function):
    with pytest.raises(ConfigError, match="parentheses"):
        module_cache.cached(function)(1)


@pytest.mark.parametrize("template", ["{value}", "{value.missing}"])
def test_a_tag_that_cannot_be_filled_in(template):
    with pytest.raises(UncacheableArgument, match=r"\{value"):
        module_cache.cached(60, tags=[template])(lambda value: 1)({1, 2})


def test_one_string_is_not_a_list(cache):
    with pytest.raises(ConfigError, match="list of strings"):
        cache.set("key", 1, 60, tags="tag")
    with pytest.raises(ConfigError, match="must be a string"):
        cache.invalidate_tags(["tag"])
    with pytest.raises(UncacheableArgument, match="list of keys"):
        cache.delete_many("key")
