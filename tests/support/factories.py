"""Factories of cached functions. Each holds the factory's number in its own way, and multiplies by it."""

import functools
import operator
import re
import types
from dataclasses import dataclass
from datetime import timedelta, timezone

import wrapt

from cachelayer import Cache


def times(factor, number):
    return factor * number


def with_default(n):
    return lambda number, factor=n: factor * number


def with_keyword_default(n):
    return lambda number, *, factor=n: factor * number


def with_attribute(n):
    def helper(number):
        return helper.factor * number

    helper.factor = n
    return helper


def reads_attribute_of(wrap):
    def make(n):
        helper = wrap(times)
        helper.factor = n
        return helper

    return captures(make, lambda helper, number: helper(helper.factor, number))


def recursive(n):
    def helper(number, factor=n):
        return factor * number if number < 100 else helper(number - 1) + factor

    return helper


def calling(helper):
    return lambda number: helper(number)


def wrapped(n):
    def identity(number):
        return number

    @functools.wraps(identity)
    def wrapper(*args, factor=n, **kwargs):
        return factor * identity(*args, **kwargs)

    return wrapper


def by_wrapt(n):
    return wrapt.decorator(lambda function, _, args, kwargs: n * function(*args))(lambda number: number)


@dataclass(frozen=True)
class Holder:
    helper: object


class Text(str):
    pass


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, number):
        return self.factor * number


class SlottedScale:
    __slots__ = ("factor",)
    __init__, __call__ = Scale.__init__, Scale.__call__


class Scaling:
    """A decorator that is a class."""

    def __init__(self, function, factor):
        functools.update_wrapper(self, function)
        self.factor = factor

    def __call__(self, number):
        return self.factor * self.__wrapped__(number)


def captures(make, use=operator.call):
    def factory(cached, n):
        captured = make(n)
        return cached()(lambda number: use(captured, number))

    return factory


def first(container, number):
    return next(iter(container))(number)


def with_assigned_variable(cached, n):
    def function(number):
        nonlocal n
        n += 0
        return n * number

    return cached()(function)


def with_unkeyable_default(cached, n):
    helper = with_default(n)
    return cached()(lambda number, scale=helper: scale(number))


FIXED = {
    "default": captures(with_default),
    "keyword default": captures(with_keyword_default),
    "deep default": captures(lambda n: calling(calling(with_default(n)))),
    "default that is a helper": captures(lambda n: with_helper_default(with_default(n))),
    "recursive helper": captures(recursive),
    "attribute": captures(with_attribute),
    "attribute of a partial": reads_attribute_of(functools.partial),
    "attribute of an lru_cache": reads_attribute_of(functools.lru_cache),
    "attribute of a cached helper": reads_attribute_of(lambda helper: Cache("memory://").cached(60)(helper)),
    "partial": captures(lambda n: functools.partial(times, n)),
    "partial with a keyword": captures(lambda n: functools.partial(with_default(0), factor=n)),
    "partial of a built-in": captures(lambda n: functools.partial(operator.mul, n)),
    "built-in method": captures(lambda n: n.__mul__),
    "method caller": captures(lambda n: operator.methodcaller("__mul__", n)),
    "pattern": captures(lambda n: re.compile(str(n)), lambda pattern, number: int(pattern.pattern) * number),
    "time zone": captures(
        lambda n: timezone(timedelta(hours=n)),
        lambda zone, number: zone.utcoffset(None).seconds // 3600 * number,
    ),
    "subclass of str": captures(Text, lambda text, number: int(text) * number),
    "lru_cache": captures(lambda n: functools.lru_cache(with_default(n))),
    "cached helper": captures(lambda n: Cache("memory://").cached(60)(with_default(n))),
    "tuple": captures(lambda n: (with_default(n),), first),
    "frozenset": captures(lambda n: frozenset([with_default(n)]), first),
    "frozen dataclass": captures(lambda n: Holder(with_default(n)), lambda held, number: held.helper(number)),
    "wrapper's default": lambda cached, n: cached()(wrapped(n)),
    "wrapt": lambda cached, n: cached()(by_wrapt(n)),
    "decorator object": lambda cached, n: cached()(Scaling(lambda number: number, n)),
    "ignored default": lambda cached, n: cached(ignore=["factor"])(with_default(n)),
    "default left out of the key": lambda cached, n: cached(key="{number}")(with_keyword_default(n)),
    "default that can't be keyed": with_unkeyable_default,
    "own attribute": lambda cached, n: cached()(with_attribute(n)),
}
# Here the number is in something that could change after decoration.
CHANGEABLE = {
    "list": captures(lambda n: [with_default(n)], first),
    "dict": captures(lambda n: {"a": {"b": with_default(n)}}, lambda table, number: table["a"]["b"](number)),
    "set": captures(lambda n: {with_default(n), with_keyword_default(n), calling(n.__mul__)}, first),
    "data": captures(lambda n: {"factor": n}, lambda table, number: table["factor"] * number),
    "namespace": captures(lambda n: types.SimpleNamespace(n=n), lambda space, number: space.n * number),
    "callable object": captures(Scale),
    "slots": captures(SlottedScale),
    "bound method": captures(lambda n: Scale(n).__call__),
    "assigned variable": with_assigned_variable,
}


def with_helper_default(helper):
    return lambda number, scale=helper: scale(number)


def make(cache, kind, n, **options):
    return (FIXED | CHANGEABLE)[kind](functools.partial(cache.cached, 60, **options), n)
