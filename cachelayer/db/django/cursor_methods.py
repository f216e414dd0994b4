"""The drivers' ways to run a statement without `execute`, which Django's cursor passes straight on."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from django.db.backends.utils import CursorWrapper

from cachelayer.db.link import text_of

Reporting = Callable[[Any, str, Any], AbstractContextManager[None]]
"""Takes the cursor, the statement and its parameters. The statement runs in the block."""

_STATEMENTS = {"callproc": "CALL {}()", "copy_from": "COPY {}", "copy_to": "SELECT * FROM {}"}
_STATEMENTS |= dict.fromkeys(["copy", "copy_expert", "executescript", "stream"], "{}")
_KEYWORDS = "statement", "query", "sql", "table", "procname"


def wrap_cursor_methods(reporting: Reporting, cls: Any = CursorWrapper) -> None:
    for name in _STATEMENTS:
        own = vars(cls).get(name)
        if not isinstance(own, _CursorMethod) and (own or cls is CursorWrapper):
            setattr(cls, name, _CursorMethod(name, own, reporting))
    for subclass in cls.__subclasses__():
        if subclass.__module__.startswith("django."):
            wrap_cursor_methods(reporting, subclass)


class _CursorMethod:
    """It is there only if the driver's cursor has the method, since programs tell drivers apart by that."""

    def __init__(self, name: str, own: Any, reporting: Reporting) -> None:
        self._name, self._own, self._method = name, own, _wrapped(name, own, reporting)

    def __get__(self, cursor: Any, _: type) -> Any:
        if cursor is None:
            return self._method
        if not self._own:
            getattr(cursor.cursor, self._name)
        return functools.partial(self._method, cursor)


def _wrapped(name: str, own: Any, reporting: Reporting) -> Callable[..., Any]:
    def call(cursor: Any, *args: Any, **kwargs: Any) -> Any:
        return own(cursor, *args, **kwargs) if own else getattr(cursor.cursor, name)(*args, **kwargs)

    def report(cursor: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AbstractContextManager[None]:
        first, second, *_ = *args, None, None
        given = second if name in ("copy_from", "copy_to") else first
        given = given or next((kwargs[key] for key in _KEYWORDS if key in kwargs), "")
        parameters = kwargs.get("params", second) if name in ("copy", "stream") else None
        return reporting(cursor, _STATEMENTS[name].format(text_of(given, cursor.db.connection)), parameters)

    def method(cursor: Any, *args: Any, **kwargs: Any) -> Any:
        with report(cursor, args, kwargs):
            return call(cursor, *args, **kwargs)

    @contextmanager
    def copy(cursor: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with report(cursor, args, kwargs), call(cursor, *args, **kwargs) as transfer:
            yield transfer

    def stream(cursor: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
        with report(cursor, args, kwargs):
            yield from call(cursor, *args, **kwargs)

    return copy if name == "copy" else stream if name == "stream" else method
