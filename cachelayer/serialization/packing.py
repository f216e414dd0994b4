"""Values as msgpack, with their types.

A value that msgpack would change travels as a list of its parts, ending in a marker that indexes a table
of handlers. A list of like rows travels as columns.
"""

from collections.abc import Callable, Iterable
from typing import Any

import msgpack

from cachelayer.serialization.columns import as_columns, as_rows
from cachelayer.serialization.types import (
    NATIVE,
    TypeHandler,
    Unsupported,
    add_handler,
    handler_for,
    handler_named,
)

MAX_DEPTH = 128

# A dict whose keys need handlers of their own.
_PAIRS = TypeHandler(
    "dict",
    lambda value: [list(value), list(value.values())],
    lambda parts: dict(zip(*parts, strict=True)),
    labels=(".keys()", ".values()"),
)
_ROWS = TypeHandler("rows", list, as_rows)
add_handler(dict, _PAIRS)
add_handler(None, _ROWS)


class UnknownType(Exception):
    """Has the name of a class that this process lacks or has in another shape, and that shape."""


Describe = Callable[[TypeHandler], object]
"""Gives a handler's entry in the table."""
Resolve = Callable[[Any], TypeHandler]
"""The way back."""


def describe_handler(handler: TypeHandler) -> object:
    return handler.name, handler.shape


def resolve_handler(entry: Any) -> TypeHandler:
    name, shape = entry
    handler = handler_named(name)
    if handler is None or (handler.shape != shape and not handler.fits(shape)):
        raise UnknownType(name, handler.shape if handler else None)
    return handler


def pack(value: object, describe: Describe = describe_handler) -> tuple[bytes, bytes]:
    """Return the table, which is empty for plain data, and the body. Raises `Unsupported`."""
    try:
        try:
            return _Packing(by_columns=True).pack(value, describe)
        except Unsupported:  # Only a walk row by row finds the path as the user knows it.
            return _Packing(by_columns=False).pack(value, describe)
    except RecursionError:
        raise Unsupported("is nested too deeply") from None


def unpack(table: bytes | memoryview, body: bytes | memoryview, resolve: Resolve) -> Any:
    handlers = {}
    for index, entry in enumerate(msgpack.unpackb(table)):
        handlers[b"%d" % index] = resolve(entry)
    return msgpack.unpackb(
        body,
        ext_hook=lambda _, index: handlers[index],
        list_hook=_rebuild,
        strict_map_key=False,
        unicode_errors="surrogatepass",
    )


def _rebuild(parts: list[Any]) -> Any:
    return parts.pop().build(parts) if parts and type(parts[-1]) is TypeHandler else parts


class _Packing:
    """One value's walk."""

    def __init__(self, by_columns: bool) -> None:
        self._by_columns = by_columns
        self._markers: dict[TypeHandler, Any] = {}

    def pack(self, value: object, describe: Describe) -> tuple[bytes, bytes]:
        tree = self._flatten(value, MAX_DEPTH)
        body = msgpack.packb(tree, default=self._big_int, unicode_errors="surrogatepass")
        table = msgpack.packb(list(map(describe, self._markers))) if self._markers else b""
        return table, body

    def _flatten(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if cls in NATIVE:
            return value
        if depth <= 0:
            raise Unsupported(f"contains itself, or is nested more than {MAX_DEPTH} deep")
        if cls is list:
            if NATIVE.issuperset(map(type, value)):
                return value
            if self._by_columns and (split := as_columns(value)):
                layout, columns = split
                first = self._marker(layout) if isinstance(layout, TypeHandler) else layout
                return [first, *self._flatten_all(columns, depth, None), self._marker(_ROWS)]
            return self._flatten_all(value, depth, None)
        if cls is dict and NATIVE.issuperset(map(type, value)):
            if NATIVE.issuperset(map(type, value.values())):
                return value
            return dict(zip(value, self._flatten_all(value.values(), depth, value), strict=True))
        handler = handler_for(cls)
        if handler is None:
            raise Unsupported.type_of(value)
        parts = (
            handler.split(value)
            if handler.scalar
            else self._flatten_all(handler.split(value), depth, handler)
        )
        parts.append(self._marker(handler))
        return parts

    def _flatten_all(
        self, items: Iterable[Any], depth: int, owner: TypeHandler | dict[Any, Any] | None
    ) -> list[Any]:
        flat: list[Any] = []
        try:
            for item in items:
                flat.append(item if type(item) in NATIVE else self._flatten(item, depth - 1))
        except Unsupported as error:
            _add_step(error.path, owner, len(flat))
            raise
        return flat

    def _big_int(self, number: int) -> list[Any]:
        handler = handler_for(int)
        assert handler
        return [*handler.split(number), self._marker(handler)]

    def _marker(self, handler: TypeHandler) -> Any:
        if handler not in self._markers:
            self._markers[handler] = msgpack.ExtType(0, b"%d" % len(self._markers))
        return self._markers[handler]


def _add_step(path: list[str], owner: TypeHandler | dict[Any, Any] | None, index: int) -> None:
    if isinstance(owner, dict):
        path.append(f"[{list(owner)[index]!r:.40}]")
    elif owner is None or index >= len(owner.labels):
        path.append(f"[{index}]")
    elif owner.labels[index]:
        path.append(owner.labels[index])
    elif path:  # The last step was into a dict of attributes.
        path[-1] = "." + path[-1].strip("[']")
