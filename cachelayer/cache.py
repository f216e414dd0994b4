"""`Cache` and `cache.aio`: two thin faces of the same flows."""

import os
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from copy import copy as shallow_copy
from typing import Any, ClassVar, Never, Self, TypeVar, Unpack

from cachelayer.backend import EVERYTHING, run
from cachelayer.config import CacheOptions, read_config, resolve
from cachelayer.core.deferred import DeferredBlock
from cachelayer.core.engine import Engine
from cachelayer.core.invalidation import invalidate
from cachelayer.core.policy import DEFAULT_LOAD_TIMEOUT, Ttl
from cachelayer.core.stats import Stats
from cachelayer.logs import log
from cachelayer.serialization.names import tag_names
from cachelayer.serialization.scopes import Scope, frozen_scope
from cachelayer.shared.breaker import Catch, CircuitBreaker
from cachelayer.strategies import by_key
from cachelayer.strategies.batch import BatchFunction
from cachelayer.strategies.cached import CachedFunction
from cachelayer.strategies.keying import Key
from cachelayer.strategies.options import read_options
from cachelayer.strategies.tagging import Tags
from cachelayer.strategies.typed import BatchDecorator, Decorator
from cachelayer.units import Duration

K = TypeVar("K")
T = TypeVar("T")

_warned_of_memory = False


class Cache:
    """A local tier in front of a shared one. It connects on first use.

    The URL defaults to $CACHELAYER_URL, and then to memory://. The options are `namespace` ("default"),
    `local_entries` (100,000), `local_bytes` ("64MiB"), `timeout` (0.5), `max_staleness` (1),
    `outage_ttl`, `jitter` (0.1), `max_concurrent`, `max_queued` (100), `bus`, `pickle_secret` and `enabled`.

    `scope` is a function of no arguments, such as one that gives the current tenant. Callers share a value
    only if it gives them the same. `version` names the release, in place of a fingerprint of the app's files.

    Every method that invalidates returns whether the server took the invalidation. With `wait=True` it
    returns once no process can serve the old values, or raises `BackendUnavailable`.
    """

    _default_clock: ClassVar[list[Callable[[], float]]] = [time.monotonic]

    def __init__(
        self,
        url: str | None = None,
        *,
        clock: Callable[[], float] | None = None,
        **options: Unpack[CacheOptions],
    ) -> None:
        global _warned_of_memory
        self._engine = Engine(resolve(url, options), clock or Cache._default_clock[0])
        self._scope = frozen_scope(self._engine.settings.scope.of_values)
        self.aio = AsyncCache(self._engine, self._scope)
        if not (self._engine.settings.url_chosen or _warned_of_memory):
            _warned_of_memory = True
            log.warning(
                "no URL and no $CACHELAYER_URL: using memory://, where each process has a cache of its own"
            )

    @classmethod
    def from_config(cls, source: str | os.PathLike[str] | Mapping[str, Any]) -> Self:
        """Make a cache from a TOML file or a mapping."""
        return cls(**read_config(source))

    def _without_scope(self) -> Self:
        """The same cache, for keys that already say whose they are."""
        other = shallow_copy(self)
        other._scope, other.aio = None, AsyncCache(self._engine, None)
        return other

    def cached(
        self,
        ttl: Ttl,
        *,
        tags: Tags = (),
        ignore: Iterable[str] = (),
        key: Key = None,
        name: str | None = None,
        version: int | str | None = None,
        when: Callable[[Any], object] | None = None,
        copy: bool = True,
        load_timeout: Duration = DEFAULT_LOAD_TIMEOUT,
        shards: int = 1,
        refresh_ahead: float | str | None = None,
        stale_while_revalidate: Duration | None = None,
        stale_if_error: Duration | None = None,
        soft_timeout: Duration | None = None,
        fallback: Callable[..., Any] | None = None,
        catch: Catch = Exception,
        breaker: CircuitBreaker | None = None,
        max_concurrent: int | None = None,
        max_queued: int | None = None,
        **unknown: Never,
    ) -> Decorator:
        """Cache a function, a method or a coroutine function by its arguments."""
        options = read_options(Cache.cached, locals())

        def decorate(function: Any, /) -> Any:
            return CachedFunction(self._engine, function, options).decorate()

        return decorate

    def cached_batch(
        self,
        ttl: Ttl,
        *,
        over: str | None = None,
        absent_ttl: Duration | None = None,
        tags: Tags = (),
        ignore: Iterable[str] = (),
        name: str | None = None,
        version: int | str | None = None,
        when: Callable[[Any], object] | None = None,
        copy: bool = True,
        load_timeout: Duration = DEFAULT_LOAD_TIMEOUT,
        breaker: CircuitBreaker | None = None,
        max_concurrent: int | None = None,
        max_queued: int | None = None,
        **unknown: Never,
    ) -> BatchDecorator:
        """Cache a function that takes a list of ids and returns a dict: each id is an entry of its own."""
        options = read_options(Cache.cached_batch, locals())

        def decorate(function: Any, /) -> Any:
            return BatchFunction(self._engine, function, options, over, absent_ttl).decorate()

        return decorate

    def get(self, key: object, default: Any = None) -> Any:
        """The key's value, or `default`."""
        engine, frozen = self._engine, by_key.local_key(key, self._scope)
        if entry := engine.local.hit(engine.by_key, frozen):
            return entry.take()
        return run(by_key.get(engine, engine.blocking, frozen, default))

    def get_many(self, keys: Iterable[K]) -> dict[K, Any]:
        """The values of those keys that have one."""
        return run(by_key.get_many(self._engine, self._engine.blocking, self._scope, keys))

    def get_or_load(self, key: object, loader: Callable[[], T], ttl: Ttl, tags: Iterable[str] = ()) -> T:
        """The key's value. If it has none, one caller among all processes runs `loader`."""
        engine, frozen = self._engine, by_key.local_key(key, self._scope)
        if entry := engine.local.hit(engine.by_key, frozen):
            return entry.take()  # type: ignore[no-any-return]
        return run(by_key.get_or_load(engine, engine.blocking, frozen, loader, ttl, tags))  # type: ignore[no-any-return]

    def set(
        self, key: object, value: object, ttl: Ttl, tags: Iterable[str] = (), *, wait: bool = False
    ) -> bool:
        """Replace the key's value in every process."""
        return run(
            by_key.set_many(self._engine, self._engine.blocking, self._scope, [(key, value)], ttl, tags, wait)
        )

    def set_many(
        self, mapping: Mapping[Any, Any], ttl: Ttl, tags: Iterable[str] = (), *, wait: bool = False
    ) -> bool:
        """`set` for each item."""
        return run(
            by_key.set_many(
                self._engine, self._engine.blocking, self._scope, by_key.items_of(mapping), ttl, tags, wait
            )
        )

    def delete(self, key: object, *, wait: bool = False) -> bool:
        """Invalidate one key."""
        return self.delete_many([key], wait=wait)

    def delete_many(self, keys: Iterable[Any], *, wait: bool = False) -> bool:
        """Invalidate several keys."""
        return run(by_key.delete_many(self._engine, self._engine.blocking, keys, wait))

    def invalidate_tags(self, *tags: str, wait: bool = False) -> bool:
        """Invalidate every entry that has any of the tags."""
        return run(invalidate(self._engine, self._engine.blocking, tag_names(tags), wait))

    def clear(self, *, wait: bool = False) -> bool:
        """Invalidate every entry of this namespace."""
        return run(invalidate(self._engine, self._engine.blocking, [EVERYTHING], wait))

    def deferred(self, *, wait: bool = False) -> "Deferred":
        """Hold invalidations until the end of a `with` or `async with` block. Put it around a transaction."""
        return Deferred(self._engine, wait)

    def stats(self) -> Stats:
        """What this process has done."""
        return self._engine.stats()

    def close(self) -> None:
        """Release the thread and connections. Undelivered invalidations raise `BackendUnavailable`."""
        run(self._engine.close(self._engine.blocking))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aio.close()

    def __repr__(self) -> str:
        settings = self._engine.settings
        return f"Cache({str(settings.address)!r}, namespace={settings.namespace!r})"


class AsyncCache:
    """`Cache`'s methods, awaited."""

    def __init__(self, engine: Engine, scope: Scope | None) -> None:
        self._engine, self._scope = engine, scope

    async def get(self, key: object, default: Any = None) -> Any:
        engine, frozen = self._engine, by_key.local_key(key, self._scope)
        if entry := engine.local.hit(engine.by_key, frozen):
            return entry.take()
        return await by_key.get(engine, engine.asyncio, frozen, default)

    async def get_many(self, keys: Iterable[K]) -> dict[K, Any]:
        return await by_key.get_many(self._engine, self._engine.asyncio, self._scope, keys)

    async def get_or_load(
        self, key: object, loader: Callable[[], Awaitable[T]], ttl: Ttl, tags: Iterable[str] = ()
    ) -> T:
        engine, frozen = self._engine, by_key.local_key(key, self._scope)
        if entry := engine.local.hit(engine.by_key, frozen):
            return entry.take()  # type: ignore[no-any-return]
        return await by_key.get_or_load(engine, engine.asyncio, frozen, loader, ttl, tags)  # type: ignore[no-any-return]

    async def set(
        self, key: object, value: object, ttl: Ttl, tags: Iterable[str] = (), *, wait: bool = False
    ) -> bool:
        return await by_key.set_many(
            self._engine, self._engine.asyncio, self._scope, [(key, value)], ttl, tags, wait
        )

    async def set_many(
        self, mapping: Mapping[Any, Any], ttl: Ttl, tags: Iterable[str] = (), *, wait: bool = False
    ) -> bool:
        return await by_key.set_many(
            self._engine, self._engine.asyncio, self._scope, by_key.items_of(mapping), ttl, tags, wait
        )

    async def delete(self, key: object, *, wait: bool = False) -> bool:
        return await self.delete_many([key], wait=wait)

    async def delete_many(self, keys: Iterable[Any], *, wait: bool = False) -> bool:
        return await by_key.delete_many(self._engine, self._engine.asyncio, keys, wait)

    async def invalidate_tags(self, *tags: str, wait: bool = False) -> bool:
        return await invalidate(self._engine, self._engine.asyncio, tag_names(tags), wait)

    async def clear(self, *, wait: bool = False) -> bool:
        return await invalidate(self._engine, self._engine.asyncio, [EVERYTHING], wait)

    def deferred(self, *, wait: bool = False) -> "Deferred":
        return Deferred(self._engine, wait)

    async def close(self) -> None:
        await self._engine.close(self._engine.asyncio)


class Deferred:
    """The invalidations go out even if the block fails: part of its work may have been committed."""

    def __init__(self, engine: Engine, wait: bool) -> None:
        self._engine, self._wait = engine, wait

    def __enter__(self) -> None:
        self._held = DeferredBlock(self._engine, self._wait)

    def __exit__(self, error: object, *_: object) -> None:
        run(invalidate(self._engine, self._engine.blocking, self._held.end(bool(error)), self._held.wait))

    async def __aenter__(self) -> None:
        self.__enter__()

    async def __aexit__(self, error: object, *_: object) -> None:
        await invalidate(self._engine, self._engine.asyncio, self._held.end(bool(error)), self._held.wait)
