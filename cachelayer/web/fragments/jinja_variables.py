"""Reporting which variables of a Jinja template a block uses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

from jinja2.runtime import Context, Macro, Undefined
from jinja2.utils import missing

from cachelayer.web.adapters.jinja_internals import closed_over
from cachelayer.web.fragments.dependencies import Dependencies

_listeners: ContextVar[tuple[Callable[[str, object], None], ...]] = ContextVar(
    "cachelayer_jinja_listeners", default=()
)


class TrackedContext(Context):
    """Blocks, included templates and functions that take the context all find their variables here."""

    def resolve_or_missing(self, key: str) -> Any:
        value = super().resolve_or_missing(key)
        for listener in _listeners.get():
            listener(key, value)
        return value


class OuterVariables:
    """The variables from outside a block: those of its context, and those that it closes over."""

    def __init__(self, context: Context, block: Macro) -> None:
        self._context, self._block = context, block

    @cached_property
    def _closed_over(self) -> dict[str, tuple[str, Any]]:
        return closed_over(self._block)

    def find(self, key: str) -> object:
        """A key is a name in the context, a path into the block's closure, or a name and a path."""
        name, slash, path = key.partition("/")
        value = self._context.resolve_or_missing(name) if name else None
        if slash:
            _, value = (closed_over(value) if name else self._closed_over).get(slash + path, ("", None))
        return None if value is missing or issubclass(type(value), Undefined) else value

    def find_request(self) -> object:
        """A macro that is imported without the context may have the request as an argument."""
        if (request := self.find("request")) is not None:
            return request
        return next((value for name, value in self._closed_over.values() if name == "request"), None)

    @contextmanager
    def tracking(self, dependencies: Dependencies) -> Iterator[None]:
        for key, (name, value) in self._closed_over.items():
            dependencies.note_variable(key, name, value)
        token = _listeners.set((*_listeners.get(), partial(self._note, dependencies)))
        try:
            yield
        finally:
            _listeners.reset(token)

    def _note(self, dependencies: Dependencies, name: str, value: Any) -> None:
        """An included template also finds the block's own variables in its context. Those don't count."""
        context = self._context
        if value is context.vars.get(name, context.parent.get(name, missing)):
            dependencies.note_variable(name, name, value)
            for key, (inner, held) in closed_over(value).items():
                dependencies.note_variable(name + key, inner, held)
