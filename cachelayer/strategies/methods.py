"""Cached methods: `invalidate` and the rest are bound to the instance too, as no plain function can."""

import functools
import inspect
from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

Extras = Callable[..., Mapping[str, Callable[..., Any]]]


class Method(functools.partial[Any]):
    """A partial, here and when bound, because it calls at C speed and `inspect` sees through it."""

    _bound: type[functools.partial[Any]]

    @classmethod
    def of(cls, wrapper: Callable[..., Any], extras_for: Extras) -> "Method":
        class Bound(functools.partial[Any]):
            __doc__ = wrapper.__doc__

            def __getattr__(self, name: str) -> Any:
                return extras_for(*self.args).get(name) or getattr(self._as_method(), name)

            @property
            def __signature__(self) -> inspect.Signature:
                return inspect.signature(self._as_method())

            def __reduce__(self) -> Any:
                return self._as_method().__reduce__()

            def __eq__(self, other: object) -> bool:
                return isinstance(other, Bound) and self._as_method() == other._as_method()

            def __hash__(self) -> int:
                return hash(self._as_method())

            def _as_method(self) -> MethodType:
                return MethodType(wrapper, *self.args)

        method = cls(wrapper)
        functools.update_wrapper(method, wrapper)
        method._bound = Bound
        return method

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Any]:
        return self.func if instance is None else self._bound(self.func, instance)
