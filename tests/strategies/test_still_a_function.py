"""A cached function is still a function, to the standard library and to others that wrap or inspect it."""

import abc
import asyncio
import copy
import dataclasses
import enum
import functools
import inspect
import math
import multiprocessing
import operator
import pickle
import pydoc
import typing
import weakref
from unittest import mock

import blinker
import celery
import fastapi
import httpx
import jinja2
import pydantic
import pytest
from asgiref.sync import iscoroutinefunction
from django.contrib import admin
from django.template import Context, Engine
from django.utils.decorators import method_decorator

from cachelayer import Cache, ConfigError
from tests.support.models import Box, Session

module_cache = Cache("memory://")
Ids = list[int]


class Keyed:
    def __init__(self, number=1):
        self.number = number

    def __cache_key__(self):
        return self.number


class Shop(Keyed):
    @module_cache.cached(60)
    def plain(self, ids: "Ids") -> dict:
        """The documentation."""
        return dict.fromkeys(ids, self.number)

    @module_cache.cached(60)
    async def awaited(self, ids: "Ids") -> dict:
        """The documentation."""
        return dict.fromkeys(ids, self.number)

    @module_cache.cached_batch(60)
    def batch(self, ids: "Ids") -> dict:
        """The documentation."""
        return dict.fromkeys(ids, self.number)

    @module_cache.cached_batch(60)
    async def awaited_batch(self, ids: "Ids") -> dict:
        """The documentation."""
        return dict.fromkeys(ids, self.number)

    @classmethod
    @module_cache.cached(60)
    def of_class(cls, number):
        return number

    @staticmethod
    @module_cache.cached(60)
    def static(number):
        return number


def result(value):
    return asyncio.run(value) if inspect.iscoroutine(value) else value


@pytest.fixture
def cache(open_cache):
    return open_cache("memory://")


@pytest.fixture(params=["cached", "cached_batch"])
def cached(request, cache):
    return functools.partial(getattr(cache, request.param), 60)


@pytest.fixture(params=["plain", "awaited", "batch", "awaited_batch"])
def name(request):
    return request.param


def test_inspection(name):
    unbound, bound = getattr(Shop, name), getattr(shop := Shop(), name)
    assert inspect.isfunction(unbound) and inspect.ismethod(bound)
    assert bound.__func__ is unbound is vars(Shop)[name] and bound.__self__ is shop
    assert [list(inspect.signature(each).parameters) for each in (unbound, bound)] == [
        ["self", "ids"],
        ["ids"],
    ]
    for each in (unbound, bound):
        assert (each.__module__, each.__qualname__) == (__name__, f"Shop.{name}")
        assert typing.get_type_hints(each) == {"ids": Ids, "return": dict}
        assert f"def {name}(" in inspect.getsource(each)
        assert "The documentation." in pydoc.render_doc(each)
        assert inspect.iscoroutinefunction(each) == iscoroutinefunction(each) == name.startswith("awaited")
        assert each.__wrapped__ is inspect.unwrap(each)
        assert "invalidate" in dir(each) and f"Shop.{name}" in repr(each)


def test_pickling_and_copying(name):
    unbound, bound = getattr(Shop, name), getattr(Shop(7), name)
    for clone in (copy.copy, copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))):
        assert clone(unbound) is unbound
        assert result(clone(bound)([1])) == {1: 7}


def test_a_pool_of_processes():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map(Shop(7).plain, [[1]]) == pool.starmap(Shop.batch, [(Shop(7), [1])]) == [{1: 7}]
        assert pool.map(Shop.of_class, [2]) == pool.map(Shop.static, [2]) == [2]


def test_a_weak_method_can_still_invalidate(name):
    shop = Shop()
    reference = weakref.WeakMethod(getattr(shop, name))
    assert {reference()} == {getattr(shop, name)}
    reference().cache_clear()
    result(reference()([1])), result(reference().invalidate([1]))
    assert reference().stats().local_entries == 0
    del shop
    assert reference() is None


def test_a_signal_keeps_its_receiver():
    signal, shop = blinker.Signal(), Shop(7)
    signal.connect(shop.batch)
    assert signal.send([1]) == [(shop.batch, {1: 7})]


def test_autospec(name):
    shop = Shop()
    with mock.patch.object(Shop, name, autospec=True) as patched:
        result(getattr(shop, name)([1]))
        with pytest.raises(TypeError):
            result(getattr(shop, name)())
    patched.assert_called_once_with(shop, [1])


def test_attributes_set_above_below_and_later(cached):
    class Order(Keyed):
        @admin.display(description="above")
        @cached()
        @admin.display(ordering="below")
        def lines(self, ids=()):
            pytest.fail("a template ran it")

        lines.alters_data = True

    Order.lines.boolean = True
    for each in (Order.lines, Order().lines):
        assert (each.short_description, each.admin_order_field, each.boolean) == ("above", "below", True)
    assert Engine().from_string("{{ order.lines }}").render(Context({"order": Order()})) == ""


def test_abstract_methods(cached):
    class Base(abc.ABC):
        @abc.abstractmethod
        @cached()
        def above(self, ids): ...

        @cached()
        @abc.abstractmethod
        def below(self, ids): ...

    assert type("Derived", (Base,), {}).__abstractmethods__ == {"above", "below"}


def test_descriptors_above(cache):
    class Account(Keyed):
        @cache.cached(60)
        def add(self, a=0, b=0):
            return self.number + a + b

        total, once, add_ten = property(add), functools.cached_property(add), functools.partialmethod(add, 10)

        @functools.singledispatchmethod
        @cache.cached(60)
        def kind(self, value):
            return "other"

        @kind.register
        @cache.cached(60)
        def _(self, value: int):
            return "int"

    account = Account()
    assert (account.total, account.once, account.add_ten(2), Account.add_ten(account, 2)) == (1, 1, 13, 13)
    assert (account.kind(1), account.kind("")) == ("int", "other")


def test_a_method_given_to_another_class_is_bound_to_its_instances():
    class Kiosk(Keyed):
        plain = Shop.plain

    Kiosk().plain([1])
    assert Kiosk().plain.explain([1]).local_ttl


def test_enums_and_slots(cached):
    def values(self, ids):
        return dict.fromkeys(ids, self.value)

    class Colour(enum.Enum):
        RED = 1
        get = cached()(values)

    @dataclasses.dataclass(slots=True)
    class Point:
        value: int
        get = cached()(values)

    assert (len(Colour), Colour.RED.get([0]), Point(2).get([0])) == (1, {0: 1}, {0: 2})


def test_pydantic(cache, cached):
    class Item(pydantic.BaseModel):
        price: int

        @pydantic.validate_call
        @cached()
        def totals(self, ids: list[int]):
            return {count: count * self.price for count in ids}

        @cached()
        def _private(self, ids):
            return {}

        @pydantic.computed_field
        @cache.cached(60)
        def double(self) -> int:
            return 2 * self.price

    item = Item(price=3)
    assert (item.totals(["2"]), item._private([]), item.model_dump()) == (
        {2: 6},
        {},
        {"price": 3, "double": 6},
    )


def test_a_bound_celery_task(cache, cached):
    @celery.Celery(set_as_current=False).task(bind=True, shared=False)
    @cached(ignore=["self"])
    def names(self, ids):
        return dict.fromkeys(ids, self.name)

    assert names([1]) == names.apply([[1]]).get() == {1: f"{__name__}.names"}
    assert cache.stats().loads == 1


async def test_a_fastapi_dependency_with_string_annotations(name):
    app, shop = fastapi.FastAPI(), Shop(7)

    @app.post("/")
    def route(found: typing.Annotated[dict, fastapi.Depends(getattr(shop, name))]):
        return found

    async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
        assert (await client.post("http://app/", json=[1])).json() == {"1": 7}


def test_jinjas_pass_context(cache):
    class Helpers(Keyed):
        @jinja2.pass_context
        @cache.cached(60, ignore=["context"])
        def double(self, context, number):
            return 2 * number

    assert jinja2.Template("{{ helpers.double(2) }}").render(helpers=Helpers()) == "4"


def test_djangos_method_decorator(cache):
    class Account(Keyed):
        @method_decorator(cache.cached(60))
        def times(self, factor):
            return self.number * factor

    assert [Account(number).times(10) for number in (1, 2, 1)] == [10, 20, 10]
    assert cache.stats().loads == 2


def test_a_first_parameter_with_another_name(cache):
    class Table(Keyed):
        @cache.cached(60, ignore=["this"])
        def title(this, page=1):
            return type(this).__name__

        @cache.cached_batch(60)
        def rows(this, numbers):
            return dict.fromkeys(numbers, this.number)

        @classmethod
        @cache.cached(60, ignore=["klass"])
        def kind(klass):
            return klass.__name__

        @staticmethod
        @cache.cached(60)
        def static(number):
            return number

    class Users(Table):
        pass

    assert [Table().title(5), Users().title(5), Table.kind(), Users.kind()] == ["Table", "Users"] * 2
    assert (Table().rows([5]), Table().static(5)) == ({5: 1}, 5)
    for method in (Table().title, Table().rows, Table().static):
        method.invalidate(5)
        assert method.stats().local_entries == 0


def test_a_static_method_below(cache):
    class Tools:
        @cache.cached(60)
        @staticmethod
        def double(number):
            return 2 * number

    assert (Tools.double(2), Tools().double(2), Tools.double.stats().loads) == (4, 4, 1)


class Adder(Keyed):
    def __call__(self, number):
        return self.number + number


@pytest.mark.parametrize(
    ("function", "argument"),
    [
        *((math.sqrt, 4), (math.log, 1), (max, (1, 2)), (str.upper, "a"), ("-".join, "ab"), (int, "1")),
        *((Box, 1), (Adder(), 1), (operator.itemgetter(0), "ab"), (functools.partial(int, base=2), "11")),
        (functools.partial(max, key=abs), (1, -2)),
    ],
)
def test_other_callables(cache, function, argument):
    cached = cache.cached(60)(function)
    assert cached(argument) == cached(argument) == function(argument)
    cached.invalidate(argument)
    assert (cached.stats().loads, cached.stats().local_entries) == (1, 0)
    assert cached.__wrapped__ is function


def test_callables_of_one_name_keep_their_own_values(cache):
    adders = [Adder(1), Adder(2), functools.partial(operator.add, 3), functools.partial(operator.add, 4)]
    assert [cache.cached(60)(adder)(10) for adder in adders] == [11, 12, 13, 14]
    with pytest.raises(ConfigError, match=r"Session object without __cache_key__.*name="):
        cache.cached(60)(functools.partial(operator.add, Session()))


def test_the_methods_of_lru_cache(name):
    method = getattr(Shop(), name)
    method.cache_clear()
    for ids in ([1], [1], [1], [2]):
        result(method(ids))
    assert method.cache_info()._asdict() == {"hits": 2, "misses": 2, "maxsize": 100_000, "currsize": 2}
    assert method.cache_parameters() == {"maxsize": 100_000, "typed": True}
    method.cache_clear()
    assert method.cache_info() == (0, 0, 100_000, 0)


async def test_cache_clear_reaches_the_server_without_being_awaited(open_cache, shared_redis):
    @open_cache(shared_redis.url).cached(60)
    async def one():
        return 1

    await one()
    one.cache_clear()
    await one()
    assert one.stats().loads == 2
