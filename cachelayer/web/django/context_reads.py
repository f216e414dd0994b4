"""Reporting which variables of a Django `Context` a block uses."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from django.template import Context
from django.utils.functional import SimpleLazyObject

from cachelayer.web.fragments.dependencies import Dependencies
from cachelayer.web.fragments.request_parts import is_private, is_user


class OuterVariables(Mapping[str, Any]):
    """The variables from outside a block. On top of the context, it is asked for each of them first."""

    def __init__(self, context: Context) -> None:
        self._context, self._layers = context, context.dicts[::-1]

    def find(self, name: str) -> Any:
        return next((layer[name] for layer in self._layers if name in layer), None)

    def find_request(self) -> object:
        return getattr(self._context, "request", None) or self.find("request")

    @contextmanager
    def tracking(self, dependencies: Dependencies) -> Iterator[None]:
        self._note, self._copied = dependencies.note_variable, set[str]()
        layers: list[Any] = self._context.dicts
        layers.append(self)
        try:
            yield
        finally:
            layers.pop()

    def __contains__(self, name: object) -> bool:
        return any(name in layer for layer in self._layers)

    def __getitem__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        value, is_copy = self.find(name), name in self._copied
        self._copied.discard(name)
        # Every inclusion tag copies the token, and `flatten` copies all variables. Few of those are used.
        is_visitors = isinstance(name, str) and (is_private(name, value) or is_user(name, value))
        if is_visitors and (is_copy or name == "csrf_token") and type(value) not in (type(None), bool):
            return SimpleLazyObject(partial(self._use, name, value))
        return self._use(name, value)

    def _use(self, name: str, value: object) -> object:
        if isinstance(name, str):
            self._note(name, name, value)
        return value

    def __setitem__(self, name: str, value: object) -> None:
        """For `set_upward`, as in a named `{% cycle %}`."""
        next(layer for layer in self._layers if name in layer)[name] = value

    def __iter__(self) -> Iterator[str]:
        names = dict.fromkeys(name for layer in self._layers for name in layer)
        self._copied.update(names)
        return iter(names)

    def __len__(self) -> int:
        return len({name for layer in self._layers for name in layer})
