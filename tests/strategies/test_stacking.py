"""`cached` among other decorators, and functions that only look alike."""

import functools
import gc
import weakref

import pydantic
import pytest

from cachelayer import ConfigError, UncacheableArgument
from tests.support.models import Session


@pytest.fixture
def cache(open_cache):
    return open_cache("memory://")


def under(wrapper):
    return lambda function: functools.wraps(function)(lambda *args, **kwargs: wrapper(function, args, kwargs))


def test_a_wrapper_that_reads_keywords_gets_them_as_given(cache):
    @cache.cached(60)
    @under(lambda function, args, kwargs: function(*args, **{"lang": "de", **kwargs}))
    def greet(number, lang="en"):
        return lang

    assert [greet(1), greet(1, lang="en"), greet(1), greet.refresh(1)] == ["de", "en", "de", "de"]
    assert greet.stats().loads == 3
    greet.invalidate(number=1)
    assert greet.stats().local_entries == 0


def test_a_wrapper_with_a_keyword_of_its_own(cache):
    @cache.cached(60)
    @under(lambda function, args, kwargs: kwargs.get("times", 1) * function(*args))
    def echo(number):
        return number

    assert [echo(2), echo(2, times=3), echo(2, times=4), echo(2, times=3)] == [2, 6, 8, 6]
    assert echo.stats().loads == 3


def test_a_wrapper_that_adds_a_keyword(cache):
    @cache.cached(60, ignore=["db"])
    @under(lambda function, args, kwargs: function(*args, db=Session()))
    def row(number, db):
        return number

    assert ([row(1), row(2), row(1)], row.stats().loads) == ([1, 2, 1], 2)


def test_a_wrapper_that_shifts_the_arguments_gives_each_call_its_own_value(cache):
    @cache.cached(60, ignore=["db"])
    @under(lambda function, args, kwargs: function(Session(), *args))
    def row(db, number=0):
        return number

    assert ([row(1), row(2), row(1)], row.stats().loads) == ([1, 2, 1], 2)
    row.invalidate(number=1)
    assert (row(1), row.stats().loads) == (1, 3)


def test_tags_are_not_made_from_arguments_that_may_be_shifted(cache):
    @cache.cached(60, ignore=["db"], tags=["row:{number}"])
    @under(lambda function, args, kwargs: function(Session(), *args))
    def row(db, number=0):
        return number

    with pytest.raises(UncacheableArgument, match="above it"):
        row(1)


def test_a_wrapper_that_passes_an_ignored_string_on(cache):
    @cache.cached(60, ignore=["token"])
    @under(lambda function, args, kwargs: function(*args, **kwargs))
    def row(token, number=0):
        return number

    assert [row("a"), row("a"), row("a", 1), row("b", 1), row("a", number=2), row("b", number=2)] == [
        0,
        0,
        1,
        1,
        2,
        2,
    ]
    assert row.stats().loads == 3
    row.invalidate(number=0)
    assert row.stats().local_entries == 2


def test_a_decorator_above_a_method_does_not_make_invalidate_guess(cache):
    class Shop:
        @under(lambda function, args, kwargs: function(*args))
        @cache.cached(60, ignore=["self"])
        def page(self, number=1):
            return number

    assert Shop().page(5) == 5
    with pytest.raises(TypeError, match="not bound"):
        Shop().page.invalidate(5)


def test_subclasses_that_share_a_method_do_not_share_its_results(cache):
    class Table:
        @cache.cached(60, ignore=["self"])
        def rows(self, page):
            return type(self).__name__

    class Users(Table):
        pass

    assert [Table().rows(1), Users().rows(1), Users().rows.refresh(1)] == ["Table", "Users", "Users"]
    Table.rows.invalidate(page=1)
    assert Table.rows.stats().local_entries == 0


def test_a_key_cannot_leave_out_self_by_accident(cache):
    with pytest.raises(ConfigError, match=r"ignore=\['self'\]"):
        cache.cached(60, key=lambda number: number)(lambda self, number: 1)


def test_invalidate_wants_an_argument_whose_default_is_a_placeholder(cache):
    placeholder = pydantic.Field(1)
    function = cache.cached(60)(lambda number, page=placeholder: 1)
    with pytest.raises(TypeError, match="'page'"):
        function.invalidate(1)


@pytest.mark.parametrize("function", [lambda number: 1, lambda number, **more: 1])
def test_invalidate_can_wait(cache, function):
    cached = cache.cached(60)(function)
    cached(1)
    assert cached.invalidate(1, wait=True)
    assert cached.stats().local_entries == 0


def test_captured_functions_are_part_of_the_code(open_cache):
    def without_wraps(function):
        return open_cache("memory://shared").cached(60)(lambda: function())

    assert [without_wraps(body)() for body in (lambda: 1, lambda: 2)] == [1, 2]


def test_closures_whose_variable_is_set_after_decoration_are_refused(cache):
    def make(number):
        factor = None
        function = cache.cached(60)(lambda: factor)
        factor = number
        return function

    assert make(2)() == 2
    with pytest.raises(ConfigError, match="'factor'"):
        make(3)


def test_a_closure_that_is_gone_does_not_keep_what_it_captured(cache):
    def view(number, session):
        cache.cached(60)(lambda: session and number)()
        return weakref.ref(session)

    session = view(1, Session())
    gc.collect()
    assert session() is None


def test_a_new_when_does_not_serve_what_it_would_refuse(cache):
    def nothing():
        return None

    cache.cached(60)(nothing)()
    stricter = cache.cached(60, when=lambda result: result is not None)(nothing)
    stricter()
    assert stricter.stats().loads == 1
