"""Promise 4: calls share an entry only when they are the same call."""

import copy
import dataclasses
import functools
import inspect
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from itertools import count
from uuid import UUID

import pydantic
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cachelayer import Cache, ConfigError, UncacheableArgument, WriteThrough
from cachelayer.serialization.keys import digest, freeze
from tests.support.models import Box, Crate, Derived, Frozen, Level, Model, Pair, Session, Slotted, Word
from tests.support.strategies import describe, similar_values, values

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
DISTINCT = [
    *(1, True, 1.0, "1", b"1", Level.LOW, Decimal(1), Decimal("1.0"), UUID(int=1), 1 + 0j, 2**64, -(2**64)),
    *(None, "None", "", "Bob", "bob", Word.BOB, 0.0, -0.0, "\ud800", int, str),
    *((1,), (True,), [1], {1}, frozenset({1}), {1: 1}, (), [], {}, ("tuple", 1), ("bool", True)),
    *([[1, 2], [3]], [[1], [2, 3]], {"a": 1, "b": 2}, {"b": 2, "a": 1}, (1, 2), Pair(1, 2)),
    *(Box(1), Box(True), Crate(1), Frozen(1), Slotted(1), Model(content=1), Model(content=1, more=2)),
    *(Derived(0, 2), Derived(0, 3), NOON, NOON.astimezone(timezone(timedelta(hours=1))), date(2030, 1, 1)),
    NOON.replace(tzinfo=None),
]


@pytest.fixture
def numbered(cache):
    """Decorates a signature with a body that returns a new number on every load."""

    def decorate(signature, **options):
        numbers = count()
        function = functools.wraps(signature)(lambda *args, **kwargs: next(numbers))
        function.__signature__ = inspect.signature(signature)
        del function.__wrapped__  # It stands for a plain function, not for a decorated one.
        return cache.cached(60, **options)(function)

    return decorate


def test_look_alikes_get_entries_of_their_own(cache, other):
    numbers = count()
    for each in (cache, cache, other):
        function = each.cached(60, name="f")(lambda argument: next(numbers))
        assert [function(copy.deepcopy(argument)) for argument in DISTINCT] == list(range(len(DISTINCT)))


def test_arguments_do_not_run_together(numbered):
    function = numbered(lambda a, b: None)
    assert [function("x:y", "z"), function("x", "y:z"), function("z", "x:y")] == [0, 1, 2]


SPELLINGS = [((1,), {}), ((), {"a": 1}), ((1, "home"), {}), ((), {"tab": "home", "a": 1, "flag": False})]


@pytest.mark.parametrize(("args", "kwargs"), SPELLINGS)
def test_every_spelling_is_one_entry(open_cache, url, args, kwargs):
    numbers = count()
    function = open_cache(url).cached(60)(lambda a, tab="home", *, flag=False: next(numbers))
    assert [function(*args, **kwargs) for args, kwargs in SPELLINGS] == [0] * 4
    function.invalidate(*args, **kwargs)
    assert function(1) == 1


@pytest.mark.parametrize(("args", "kwargs"), SPELLINGS)
async def test_every_spelling_of_an_async_call_is_one_entry(open_cache, args, kwargs):
    numbers = count()

    @open_cache("memory://").cached(60)
    async def function(a, tab="home", *, flag=False):
        return next(numbers)

    assert [await function(*args, **kwargs) for args, kwargs in SPELLINGS] == [0] * 4
    await function.invalidate(*args, **kwargs)
    assert await function(1) == 1


def test_every_kind_of_parameter(cache):
    @cache.cached(60)
    def echo(a, /, type, *int, key=None, self=0, **kwargs):
        return [a, type, int, key, self, kwargs]

    assert (
        echo(1, 2, 3, 4, key=5, a=6, b=7)
        == echo(1, 2, 3, 4, b=7, a=6, key=5)
        == [1, 2, (3, 4), 5, 0, {"a": 6, "b": 7}]
    )
    assert echo.stats().loads == 1
    echo.invalidate(1, 2, 3, 4, b=7, a=6, key=5)
    assert echo.stats().local_entries == 0
    with pytest.raises(TypeError, match=r"echo\(\) missing"):
        echo(1)


def test_a_sentinel_default(open_cache, url):
    unset, numbers = object(), count()
    function = open_cache(url).cached(60)(lambda a=unset: next(numbers))
    assert [function(), function(unset), function(None), function(("default",))] == [0, 0, 1, 2]
    function.invalidate()
    assert function() == 3


@settings(max_examples=300)
@given(st.lists(similar_values | values, min_size=2, max_size=8))
def test_keys_are_equal_exactly_when_the_arguments_are_the_same(arguments):
    arguments.append(copy.deepcopy(arguments[0]))
    seen = [(describe(argument), freeze(argument), digest(freeze(argument))) for argument in arguments]
    for one in seen:
        for another in seen:
            assert (one[0] == another[0]) == (one[1] == another[1]) == (one[2] == another[2])


@given(values, values)
def test_invalidate_finds_what_the_compiled_wrapper_stored(first, second):
    function = Cache("memory://").cached(60)(lambda a, *b, **c: None)
    function(first, second, more=second)
    assert function.explain(first, second, more=second).local_ttl
    function.invalidate(first, second, more=second)
    assert function.stats().local_entries == 0


def test_keys_and_fingerprints_are_the_same_in_every_process(tmp_path):
    """Under another hash seed, on other lines, and run as a script or imported."""
    source = """
import cachelayer, dataclasses
@dataclasses.dataclass
class Query:
    words: set
@cachelayer.Cache("memory://").cached(60)
def search(query):
    return [word in {"a", "b", "c"} for word in query.words]
explained = search.explain(Query({"x", "y", "z", 1, (2.5, None)}))
print(explained.key, explained.fingerprint)
"""
    printed = set()
    for seed, arguments in enumerate([["app.py"], ["-m", "app"], ["-c", "import app"]], 1):
        (tmp_path / "app.py").write_text("\n" * seed + source)
        environment = {**os.environ, "PYTHONHASHSEED": str(seed)}
        printed.add(subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment))
    assert len(printed) == 1


def test_the_digest_is_a_fixed_format():
    """Were it to change, an invalidation would no longer reach a release that runs beside this one."""
    assert (
        digest(freeze((7, "é\ud800", b"", None, 2**70, True, 0.5, {1, 2})))
        == b"d7805c03173d8770e38a20df2e934754"
    )


@pytest.mark.parametrize(
    "text",
    ["a b", "{a}", "a\r\nb", "캐시", "x" * 10_000, "", "*", "\0", "\ud800"],
    ids=lambda t: ascii(t[:5]),
)
def test_any_text_is_a_key_and_a_tag(cache, other, text):
    cache.set(text, 1, 60, tags=[text])
    cache.set(text + "x", 2, 60, tags=[text + "x"])
    function = cache.cached(60, tags=["{a}"], name=text + "f")(lambda a: a)
    assert (other.get(text), function(text)) == (1, text)
    cache.invalidate_tags(text)
    assert cache.get_many([text, text + "x"]) == {text + "x": 2}
    assert function.stats().local_entries == 0


def test_keys_need_not_be_text(cache, other):
    keys = [1, "1", b"1", (1, "a"), UUID(int=1), None]
    cache.set_many({key: index for index, key in enumerate(keys)}, 60)
    assert list(other.get_many([*keys, 2]).items()) == list(zip(keys, range(6), strict=True))
    assert cache.get(True) is None
    with pytest.raises(UncacheableArgument, match="1 and True"):
        cache.get_many([1, True])


@pytest.mark.parametrize("argument", [Session(), lambda: 1, iter([])])
def test_an_unkeyable_argument_names_the_parameter_and_the_cure(numbered, argument):
    with pytest.raises(UncacheableArgument, match=r"'db' of .*ignore=\['db'\]"):
        numbered(lambda number, db: None)(1, argument)


@dataclasses.dataclass
class Search:
    text: str

    def compiled(self):
        self._pattern = re.compile(self.text)
        return self


@dataclasses.dataclass(slots=True)
class Slotted:
    inner: object


class Private(pydantic.BaseModel):
    _session: object = pydantic.PrivateAttr(default_factory=Session)


class KeyedBySession:
    def __cache_key__(self):
        return Session()


@pytest.mark.parametrize(
    ("argument", "fault"),
    [
        (Search("a").compiled(), "its attribute '_pattern' has type re.Pattern.*cached_property"),
        (Slotted(Search("a").compiled()), "its attribute 'inner._pattern' has type re.Pattern"),
        (Slotted([Session()]), "something in its attribute 'inner' has type .*Session"),
        (Box(Session()), "its attribute '\\w+' has type .*Session"),
        (Private(), "its attribute '_session' has type .*Session"),
        ([{"a": Session()}], "something in it has type .*Session"),
        ((1, {Session()}), "something in it has type .*Session"),
        (KeyedBySession(), "something in it has type .*Session"),
    ],
)
def test_a_fault_inside_an_argument_is_named_and_ignore_is_not_advised(numbered, argument, fault):
    with pytest.raises(UncacheableArgument, match=f"'query' of .*: {fault}.*__cache_key__") as raised:
        numbered(lambda query: None)(argument)
    assert "ignore=" not in str(raised.value)


def test_an_argument_that_contains_itself(numbered):
    cycle = []
    cycle.append(cycle)
    with pytest.raises(UncacheableArgument, match="contains itself"):
        numbered(lambda a: None)(cycle)


def test_ignored_arguments(numbered):
    function = numbered(lambda db, number, tab="home": None, ignore=["db"])
    assert [function(Session(), 7), function(Session(), 7), function(Session(), 8)] == [0, 0, 1]
    for args in [(7,), (7, "home")]:
        with pytest.raises(TypeError, match="use keywords"):
            function.invalidate(*args)
    with pytest.raises(TypeError, match="'number'"):
        function.invalidate(tab="home")
    function.invalidate(number=7)
    assert [function(Session(), 7), function(Session(), 8)] == [2, 1]


def test_invalidate_leaves_out_an_ignored_argument_where_keywords_cannot_work(numbered):
    function = numbered(lambda db, *numbers: None, ignore=["db"])
    assert function(Session(), 1, 2) == 0
    function.invalidate(1, 2)
    assert function(Session(), 1, 2) == 1


@pytest.mark.parametrize(
    "key",
    [lambda user: user.content, lambda db, user: user.content, lambda _, u: u.content, "user:{user.content}"],
)
def test_a_key_of_ones_own(numbered, key):
    function = numbered(lambda db, user: None, key=key, ignore=["db"])
    assert [function(Session(), user) for user in (Box(1), Crate(1), Box("1"))] == [0, 0, 1]
    function.invalidate(user=Box(1))
    assert function(None, Box(1)) == 2


def test_a_cached_property_does_not_change_a_dataclass_key(numbered):
    function, argument = numbered(lambda a: None), Derived(1)
    assert (function(argument), argument.digits, function(argument)) == (0, ["1"], 0)


def test_methods(open_cache, url):
    cache, loads = open_cache(url), count()

    class Account:
        def __init__(self, number):
            self.number = number

        def __cache_key__(self):
            return self.number

        @cache.cached(60)
        def get(self, year=2030):
            """The documentation."""
            return self.number, next(loads)

        @classmethod
        @cache.cached(60)
        def kind(cls, suffix=""):
            return cls.__name__

    class Savings(Account):
        pass

    # Each object is gone before the next is made, so they are likely to have one address.
    assert [Account(1).get(), Account(2).get(), Savings(1).get(), Account(1).get()] == [
        (1, 0),
        (2, 1),
        (1, 2),
        (1, 0),
    ]
    Account(1).get.invalidate()
    Account.get.invalidate(Account(2), year=2030)
    assert [Account(1).get(), Account(2).get(), Savings(1).get.refresh()] == [(1, 3), (2, 4), (1, 5)]
    assert (str(inspect.signature(Account(1).get)), Account(1).get.__name__) == ("(year=2030)", "get")
    assert Account(1).get.__doc__ == "The documentation."
    assert (account := Account(1)).get == account.get != Account(1).get
    assert (Account.kind(), Savings.kind()) == ("Account", "Savings")
    with pytest.raises(TypeError, match="pass the class"):
        Account.kind.invalidate("x")


async def test_async_methods_of_two_classes(open_cache, url):
    cache = open_cache(url)

    class A:
        @cache.cached(60, ignore=["self"])
        async def get(self, number):
            return "A"

    class B:
        @cache.cached(60)
        async def get(self, number):
            return "B"

    assert inspect.iscoroutinefunction(A().get) and inspect.iscoroutinefunction(vars(A)["get"])
    assert await A().get(1) == await A().get(1) == "A"
    await A().get.invalidate(1)
    assert A.get.stats().local_entries == 0
    with pytest.raises(UncacheableArgument, match=r"'self'.*__cache_key__"):
        await B().get(1)


def test_closures_are_told_apart_or_refused(cache):
    def make(captured, **options):
        return cache.cached(60, **options)(lambda: str(captured))

    assert [make(captured)() for captured in (1, True, (1,), 1)] == ["1", "True", "(1,)", "1"]
    assert [make([1])(), make([2])()] == ["[1]", "[2]"]
    with pytest.raises(ConfigError, match=r"'captured'.*name="):
        make([2])
    assert make([2], name="second")() == "[2]"


def test_lambdas_are_told_apart(cache):
    assert [cache.cached(60)(function)(3) for function in (lambda x: x + 1, lambda x: x * 2)] == [4, 6]


def test_bound_methods_and_partials(open_cache):
    cache = open_cache("memory://")

    @dataclass
    class Scale:
        factor: object

        def times(self, number):
            return self.factor * number

    assert [cache.cached(60)(Scale(factor).times)(5) for factor in (2, 3)] == [10, 15]
    for nameless in (Scale(Session()).times, functools.partial(Scale.times, Scale(Session()))):
        with pytest.raises(ConfigError, match="name="):
            cache.cached(60)(nameless)
    assert cache.cached(60)(functools.partial(Scale.times, Scale(2)))(5) == 10


@dataclass(frozen=True)
class Region:
    name: str

    def remember(self):
        object.__setattr__(self, "_memo", 1)
        return self


def test_a_write_reaches_a_key_whatever_it_has_memoised(open_cache, url):
    cache, saved = open_cache(url, local_entries=0), {}
    rows = WriteThrough(cache, "rows", load=lambda key: saved.get(key), save=saved.__setitem__, ttl=60)
    for get, put in ((cache.get, lambda key, value: cache.set(key, value, 60)), (rows.get, rows.put)):
        put(Region("north"), "old")
        put(Region("north").remember(), "new")
        assert get(Region("north").remember()) == "new"
        assert get(Region("north")) != "old"
    cache.delete(Region("north"))
    assert cache.get(Region("north").remember()) is None
