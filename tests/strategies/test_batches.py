"""`cached_batch`: its arguments, its results and its round trips."""

import asyncio
import functools
import threading
from uuid import UUID

import pytest

from cachelayer import Cache, ConfigError, UncacheableArgument, UncacheableValue
from cachelayer_conformance.races import PATIENCE, eventually, joiners, results, start


@pytest.fixture
def cache(connect, clock):
    return connect("memory://", clock=clock, jitter=0)


def test_keywords_and_positions_share_their_entries(open_cache):
    names = open_cache("memory://").cached_batch(60)(lambda language, ids: dict.fromkeys(ids, language))
    assert names("en", [1]) == names(ids=[1], language="en") == {1: "en"}
    assert names.stats().loads == 1


def test_other_arguments_are_part_of_each_key(cache):
    asked = []

    @cache.cached_batch(60, name="names", ignore=["db"])
    def names(db, language, user_ids):
        asked.append(user_ids)
        return dict.fromkeys(user_ids, language)

    ids = [UUID(int=1), ("a", 2)]
    assert names(object(), "en", iter(ids)) == names(None, "en", ids) == dict.fromkeys(ids, "en")
    assert names(None, "nb", ids[:1]) == {ids[0]: "nb"}
    names.invalidate(language="en", user_ids=("a", 2))
    names(None, "en", ids)
    names.invalidate_all()
    names(None, "en", ids)
    assert asked == [ids, ids[:1], ids[1:], ids]


def test_a_method():
    class Store:
        @Cache("memory://").cached_batch(60, ignore=["self"], name="rows")
        def rows(self, ids):
            return dict.fromkeys(ids, type(self).__name__)

    class Other(Store): ...

    assert (Store().rows([1]), Other().rows([1]), Store().rows([1])) == (
        {1: "Store"},
        {1: "Other"},
        {1: "Store"},
    )
    Store().rows.invalidate([1])
    assert Store.rows.stats().local_entries == 0


def test_each_value_has_its_own_ttl_and_condition(cache, clock):
    asked = []

    @cache.cached_batch(lambda value: value, name="rows", absent_ttl=5, when=lambda value: value != 30)
    def rows(ids):
        asked.append(ids)
        return {number: number for number in ids if number}

    for _ in range(3):
        rows([0, 10, 20, 30])
        clock.now += 6
    assert asked[1:] == [[0, 30], [0, 10, 30]]


def test_an_outer_function_inherits_the_tags_of_hits_and_of_loads(cache):
    rows = cache.cached_batch(60, name="rows", tags=["row:{id}"])(lambda ids: {})
    outer = cache.cached(60, name="outer")(lambda: rows([1, 2]))
    rows([1])
    for tag in ("row:1", "row:2", "row:3"):
        outer(), cache.invalidate_tags(tag)
    outer()
    assert outer.stats().loads == 3


def test_a_decorator_below_gets_the_arguments_as_given():
    def supplies(function):
        @functools.wraps(function)
        def wrapper(*args, upper=False, **kwargs):
            found = function(*args, **{"language": "nb", **kwargs}, db="session")
            return {key: text.upper() if upper else text for key, text in found.items()}

        return wrapper

    @Cache("memory://").cached_batch(60, name="rows", ignore=["db"])
    @supplies
    def rows(ids, language="en", db=None):
        return dict.fromkeys(ids, f"{language} {db}")

    assert [rows([1]), rows(ids=[1], language="en"), rows([1], upper=True)] == [
        {1: "nb session"},
        {1: "en session"},
        {1: "NB SESSION"},
    ]
    rows.invalidate(1)
    assert rows.stats().local_entries == 0


@pytest.mark.parametrize(("ids", "shares"), [([1, 2], False), ([2, 666, 1, 3], True)])
def test_an_error_reaches_only_the_batches_that_have_all_its_ids(cache, origin, ids, shares):
    rows = cache.cached_batch(60, name="rows")(lambda ids: dict.fromkeys(ids, origin.read()))
    origin.value, gate = PermissionError(), origin.pause()
    first = start(rows, [1, 2, 666])
    gate.wait()
    origin.value = "new"
    second = start(rows, ids)
    eventually(lambda: joiners(cache))
    gate.open()
    assert first.exception(PATIENCE) and bool(second.exception(PATIENCE)) == shares


def test_batches_that_call_themselves_do_not_wait_for_each_other(cache):
    both, parents = threading.Barrier(2, timeout=PATIENCE), {"a1": "a", "b1": "b"}

    @cache.cached_batch(60, name="paths")
    def paths(ids):
        if len(ids) == 2:
            both.wait()
        above = paths([parents[one] for one in ids if one in parents])
        return {one: f"{above.get(parents.get(one), '')}/{one}" for one in ids}

    found = results([start(paths, ["a", "b1"]), start(paths, ["b", "a1"])])
    assert found == [{"a": "/a", "b1": "/b/b1"}, {"b": "/b", "a1": "/a/a1"}]


def test_hits_take_one_command_and_an_outage_one_load(connect, server):
    rows = connect(server.url, local_entries=0).cached_batch(60, name="rows")(lambda ids: dict.fromkeys(ids))
    rows(range(2500))
    sent, _ = server.commands_during(lambda: rows(range(100)))
    assert [command[0] for command in sent if command[0] != "EVALSHA"] == ["MGET"]
    server.kill()
    assert (len(rows(range(100))), rows.stats().loads) == (100, 2)


async def test_a_waiter_takes_over_from_a_cancelled_batch():
    began, asked = asyncio.Event(), []

    @Cache("memory://").cached_batch(60, name="rows")
    async def rows(ids):
        asked.append(ids)
        if not began.is_set():
            began.set()
            await asyncio.Event().wait()
        return dict.fromkeys(ids, 1)

    first = asyncio.create_task(rows([1, 2, 3]))
    await began.wait()
    second = asyncio.create_task(rows([1, 2, 3]))
    await asyncio.sleep(0)
    first.cancel()
    assert (await second, asked[1:]) == ({1: 1, 2: 1, 3: 1}, [[1], [2, 3]])


@pytest.mark.parametrize(
    ("ids", "result", "error", "message"),
    [
        ("abc", {}, UncacheableArgument, "list of ids as 'ids', not one str"),
        ([1, True], {}, UncacheableArgument, "both 1 and True"),
        ([[1]], {}, UncacheableArgument, "unhashable type: 'list'"),
        ([1], [1], UncacheableValue, "dict by id"),
        (["7"], {7: "row"}, UncacheableValue, "as str, and returned it as int"),
    ],
)
def test_bad_ids_and_results(cache, ids, result, error, message):
    with pytest.raises(error, match=message):
        cache.cached_batch(60, name="rows")(lambda ids: result)(ids)


def test_it_asks_which_parameter_has_the_ids(cache):
    with pytest.raises(ConfigError, match="over="):
        cache.cached_batch(60, name="rows")(lambda shop, codes: {})
    assert cache.cached_batch(60, name="rows", over="codes")(lambda shop, codes: {shop: 1})(5, [5]) == {5: 1}
