"""Reporting which attributes of an object are read, however the reader got hold of the object."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import Any

Reader = Callable[[Any, str], Any]
"""Takes an object and a name, and returns the attribute."""

_reader: ContextVar[Reader | None] = ContextVar("cachelayer_attribute_reader", default=None)
_users: Counter[int] = Counter()
"""By an object's id, how many blocks are tracking it. Those of several tasks may end in any order."""


@contextmanager
def reading_through(reader: Reader | None) -> Iterator[None]:
    """Send this task's reads of tracked objects to `reader`. With None, they aren't reported."""
    token = _reader.set(reader)
    try:
        yield
    finally:
        _reader.reset(token)


def unreported(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with reading_through(None):
        return function(*args, **kwargs)


@contextmanager
def tracking(target: object) -> Iterator[None]:
    """Track the object in place. That leaves a cached view's tracking of the same object at work."""
    _users[key := id(target)] += 1
    if _users[key] == 1:
        cls: Any = type(target)
        object.__setattr__(target, "__class__", _tracking_subclass(cls))
    try:
        yield
    finally:
        _users[key] -= 1
        if not _users[key]:
            del _users[key]
            object.__setattr__(target, "__class__", type(target).__base__)


@cache
def _tracking_subclass(cls: Any) -> Any:
    def __getattribute__(self: object, name: str) -> Any:
        reader = _reader.get()
        if reader is None or (name.startswith("__") and name != "__dict__"):
            return cls.__getattribute__(self, name)
        return unreported(reader, self, name)

    def quiet(name: str) -> Callable[..., Any]:
        return lambda *args: unreported(getattr(cls, name), *args)

    # These use `__dict__` for a name that has been reported already, or show no values.
    methods = {name: quiet(name) for name in ("__getattr__", "__setattr__", "__dir__") if hasattr(cls, name)}
    methods["__getattribute__"] = __getattribute__
    if cls.__module__ == "flask.ctx" and hasattr(cls, "get"):  # Otherwise these would read all of `g`.
        methods["get"] = lambda self, name, default=None: getattr(self, name, default)
        methods["__contains__"] = lambda self, name: hasattr(self, name)
    return type(cls)(cls.__name__, (cls,), {**methods, "__module__": cls.__module__, "__slots__": ()})
