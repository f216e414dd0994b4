"""What write-through and write-behind share: their entries, their reads and their public methods."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Hashable, Iterable
from contextvars import copy_context
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from math import isfinite
from typing import Any, Generic, TypeVar

from cachelayer.backend import run
from cachelayer.config import takes_arguments
from cachelayer.core.engine import CacheLike, Engine
from cachelayer.core.policy import Policy, Ttl
from cachelayer.core.read_through import read
from cachelayer.errors import ConfigError
from cachelayer.local.entries import Call, Source
from cachelayer.runtime import cleanup
from cachelayer.runtime.runtimes import Runtime
from cachelayer.serialization.keys import PLAIN, freeze
from cachelayer.serialization.names import check_entry_tags, tag_name
from cachelayer.serialization.scopes import frozen_scope
from cachelayer.strategies.by_key import local_key
from cachelayer.strategies.identity import fingerprint_of
from cachelayer.strategies.keyspace import Keyspace
from cachelayer.strategies.options import checked_ttl, is_async

K = TypeVar("K")
V = TypeVar("V")

RowTags = Callable[[Any], Iterable[str]] | None
DELETED: Any = object()
"""In place of the value of a write."""


def row_key(key: object) -> Hashable:
    return key if type(key) in PLAIN else local_key(_simplest(key))


def _simplest(key: Any) -> Any:
    """Keys that are equal are one row, to a database and to the dict that `save_many` gets."""
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, tuple):
        return tuple(map(_simplest, key))
    is_whole = isinstance(key, int | float | Decimal) and isfinite(key) and key == int(key)
    return int(key) if is_whole else key


class Callback:
    """One of the user's functions, which may be sync or async."""

    def __init__(self, function: Callable[..., Any], option: str, *parameters: str) -> None:
        self._function, self._option, self.is_async = function, option, is_async(function)
        if not takes_arguments(function, len(parameters)):
            raise ConfigError(f"{option} must be a function of ({', '.join(parameters)})")
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise ConfigError(f"{option} is a generator, so calling it would do nothing")

    def check(self, runtime: Runtime) -> None:
        if self.is_async and runtime.loop() is None:
            raise ConfigError(f"{self._option} is async, so use the methods under .aio")

    async def __call__(
        self, runtime: Runtime, *arguments: object, is_in_scope: Callable[[], bool] | None = None
    ) -> Any:
        """Under `.aio` a sync function runs in a thread, and only if `is_in_scope` is true there."""
        self.check(runtime)
        call = partial(self._function, *arguments)
        if loop := runtime.loop():
            if self.is_async:
                result = call()
            else:  # Not a task, which the loop's end would cancel.
                checked = partial(self._call_in_scope, call, is_in_scope)
                work = loop.run_in_executor(None, copy_context().run, cleanup.call_as_request, checked)
                result = await runtime.see_through(work)
            return await result if inspect.isawaitable(result) else result
        if inspect.iscoroutine(result := call()):
            result.close()
            raise ConfigError(f"{self._option} gave a coroutine: make it an `async def`, and use .aio")
        return result

    def _call_in_scope(self, call: Callable[[], Any], is_in_scope: Callable[[], bool] | None) -> Any:
        cause = None
        try:
            is_safe = is_in_scope is None or is_in_scope()
        except Exception as error:  # Such as a thread-local that this thread never set.
            is_safe, cause = False, error
        if not is_safe:
            raise ConfigError(
                f"{self._option} was not called: under .aio it runs in another thread, where scope= doesn't "
                f"give the caller's scope. Keep the scope in a ContextVar, or make {self._option} async"
            ) from cause
        return call()


@dataclass(frozen=True)
class Shape:
    """How a table is cached."""

    engine: Engine
    name: str
    load: Callback
    policy: Policy
    tags: RowTags
    fingerprint: tuple[Hashable, ...]


def read_shape(cache: CacheLike, name: str, load: Callable[[Any], Any], ttl: Ttl, tags: RowTags) -> Shape:
    if not (isinstance(name, str) and name):
        raise ConfigError("the name must be a string that isn't empty")
    if not (tags is None or callable(tags)):
        raise ConfigError("tags must be a function of the key, such as lambda key: [f'user:{key}']")
    loader, policy = Callback(load, "load", "key"), Policy(checked_ttl(ttl))
    return Shape(
        cache._engine,
        name,
        loader,
        policy,
        tags,
        (freeze((fingerprint_of(load), fingerprint_of(tags))), "rows"),
    )


class Rows(ABC):
    def __init__(self, shape: Shape) -> None:
        self.engine, self.name, self._load, self.policy = shape.engine, shape.name, shape.load, shape.policy
        self._keyspace = Keyspace(self.engine, Source(shape.name), shape.policy, shape.fingerprint)
        self.source, self._tags = self._keyspace.source, shape.tags
        self._scope = frozen_scope(self.engine.settings.scope.of_values)

    def local_key(self, key: object) -> Hashable:
        return (row_key(key), self._scope()) if self._scope else row_key(key)

    def name_of(self, key: object) -> bytes:
        return self._keyspace.name_of(row_key(key))

    def call(self, key: object, frozen: Any) -> Call:
        row, scope = frozen if self._scope else (frozen, None)
        tags = map(tag_name, check_entry_tags(self._tags(key))) if self._tags else ()
        return self._keyspace.call(frozen, row, (scope,) if self._scope else None, tags)

    def in_scope(self, callback: Callback, frozen: Any) -> Callable[..., Awaitable[Any]]:
        """Tie a callback to the scope in a local key, so that it can't read or write another scope's row."""
        scope = self._scope
        return partial(callback, is_in_scope=lambda: scope() == frozen[1]) if scope else callback

    async def read(self, runtime: Runtime, key: object, frozen: Hashable) -> Any:
        call = self.call(key, frozen)
        fetch = partial(self.fetch, runtime, call, partial(self.in_scope(self._load, frozen), runtime, key))
        return await read(
            self.engine, runtime, call, self.policy, fetch if runtime.loop() else lambda: run(fetch())
        )

    @abstractmethod
    async def fetch(self, runtime: Runtime, call: Call, load: Callable[[], Awaitable[Any]]) -> Any:
        """Find the value after a miss. `load` reads the row from the database."""

    @abstractmethod
    async def write(self, runtime: Runtime, key: object, value: object) -> bool: ...


class Table(Generic[K, V]):
    def __init__(self, rows: Rows) -> None:
        self._rows, self._engine = rows, rows.engine

    def get(self, key: K) -> V | None:
        """The key's value, from the cache if it is there."""
        engine, frozen = self._engine, self._rows.local_key(key)
        if entry := engine.local.hit(self._rows.source, frozen):
            return entry.take()  # type: ignore[no-any-return]
        return run(self._rows.read(engine.blocking, key, frozen))  # type: ignore[no-any-return]

    def put(self, key: K, value: V) -> bool:
        """Write a value, or raise. False if it is written, but the cache's server couldn't be told yet."""
        return run(self._rows.write(self._engine.blocking, key, value))

    def delete(self, key: K) -> bool:
        """Like `put`."""
        return run(self._rows.write(self._engine.blocking, key, DELETED))


class AsyncTable(Generic[K, V]):
    """The same methods, awaited. Functions of yours that aren't async run in a thread."""

    def __init__(self, rows: Rows) -> None:
        self._rows, self._engine = rows, rows.engine

    async def get(self, key: K) -> V | None:
        engine, frozen = self._engine, self._rows.local_key(key)
        if entry := engine.local.hit(self._rows.source, frozen):
            return entry.take()  # type: ignore[no-any-return]
        return await self._rows.read(engine.asyncio, key, frozen)  # type: ignore[no-any-return]

    async def put(self, key: K, value: V) -> bool:
        return await self._rows.write(self._engine.asyncio, key, value)

    async def delete(self, key: K) -> bool:
        return await self._rows.write(self._engine.asyncio, key, DELETED)
