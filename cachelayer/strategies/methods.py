"""Cached methods: `invalidate` and the rest are bound to the instance too, as no plain function's can be.

Libraries decide what to do with an object by `isinstance`, so these two give their `__class__` as that of a
function and of a bound method. Each keeps the real one in a slot named `__call__`, which Python then calls
with no frame of ours in between.
"""

import functools
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType
from typing import Any

Extras = Callable[..., Mapping[str, Callable[..., Any]]]

EXTRAS_OF_A_CALL = frozenset({"invalidate", "refresh", "keep_warm", "explain"})
"""Those that take a call's arguments."""

_new, _get = object.__new__, object.__getattribute__


class Method:
    """What the class holds."""

    __slots__ = ("__call__", "__dict__", "__weakref__", "_extras_for")

    def __init__(self, wrapper: Callable[..., Any], extras_for: Extras) -> None:
        self.__call__, self._extras_for = wrapper, extras_for
        functools.update_wrapper(self, wrapper)
        self.__wrapped__ = vars(wrapper)["__wrapped__"]

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self
        bound = _new(BoundMethod)  # Its `__init__` would slow every hit.
        bound.__call__ = MethodType(self.__call__, instance)
        bound._method = self
        return bound

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return FunctionType

    def __getattr__(self, name: str) -> Any:
        return getattr(_get(self, "__call__"), name)

    def __reduce__(self) -> str:
        """By name, as a function is pickled."""
        return str(self.__qualname__)

    def __repr__(self) -> str:
        return f"<function {self.__qualname__} at {id(self):#x}>"


class BoundMethod:
    """What an instance gives."""

    __slots__ = ("__call__", "__weakref__", "_method")

    def __init__(self, method: Method, instance: object) -> None:
        """`weakref.WeakMethod` rebuilds a method in this way."""
        self.__call__ = MethodType(method.__call__, instance)
        self._method = method

    def __getattribute__(self, name: str) -> Any:
        plain: Any = _as_plain(self)
        if name in EXTRAS_OF_A_CALL and (extra := plain._extras_for(plain.__self__).get(name)):
            return extra
        return getattr(plain, name)

    def __eq__(self, other: object) -> bool:
        return _as_plain(self) == (_as_plain(other) if type(other) is BoundMethod else other)

    def __hash__(self) -> int:
        return hash(_as_plain(self))

    def __reduce__(self) -> Any:
        return _as_plain(self).__reduce__()

    def __dir__(self) -> list[str]:
        return dir(_as_plain(self))

    def __repr__(self) -> str:
        return repr(_as_plain(self))


def _as_plain(bound: BoundMethod) -> MethodType:
    return MethodType(_get(bound, "_method"), _get(bound, "__call__").__self__)
