"""A number that many processes add to."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, TypeVar

from cachelayer.backend import Store, run
from cachelayer.core.engine import Engine
from cachelayer.core.names import counter_name
from cachelayer.core.runtime import Runtime
from cachelayer.errors import BackendUnavailable, ConfigError
from cachelayer.units import to_shards

if TYPE_CHECKING:
    from cachelayer.cache import Cache

T = TypeVar("T")


class Counter:
    """Spreads its writes over up to `shards` nodes, and sums them when read.

    It never expires, and no `clear` touches it. Each method raises `BackendUnavailable` if the server fails.
    A failed `add` may or may not have counted, so it is never repeated.
    """

    def __init__(self, cache: "Cache", name: str, *, shards: int = 8) -> None:
        if not (isinstance(name, str) and name):
            raise ConfigError("a counter's name must be a string that isn't empty")
        self._engine = cache._engine
        self._flows = _Flows(self._engine, counter_name(name), to_shards(shards))
        self.aio = AsyncCounter(self._engine, self._flows)

    def add(self, n: int = 1) -> None:
        run(self._flows.add(self._engine.blocking, n))

    def value(self) -> int:
        return run(self._flows.value(self._engine.blocking))

    def reset(self) -> None:
        """Back to zero. Additions made at the same moment may or may not survive."""
        run(self._flows.reset(self._engine.blocking))


class AsyncCounter:
    """`Counter`'s methods, awaited."""

    def __init__(self, engine: Engine, flows: "_Flows") -> None:
        self._engine, self._flows = engine, flows

    async def add(self, n: int = 1) -> None:
        await self._flows.add(self._engine.asyncio, n)

    async def value(self) -> int:
        return await self._flows.value(self._engine.asyncio)

    async def reset(self) -> None:
        await self._flows.reset(self._engine.asyncio)


class _Flows:
    def __init__(self, engine: Engine, name: bytes, shards: int) -> None:
        self._engine, self._name, self._shards = engine, name, shards

    async def add(self, runtime: Runtime, n: int) -> None:
        if type(n) is not int or not -(2**63) <= n < 2**63:
            raise ConfigError("a counter takes whole numbers that fit in 64 bits")
        await self._ask(runtime, lambda store: store.add_to_counter(self._name, self._shards, n))

    async def value(self, runtime: Runtime) -> int:
        return await self._ask(runtime, lambda store: store.counter_value(self._name))

    async def reset(self, runtime: Runtime) -> None:
        await self._ask(runtime, lambda store: store.reset_counter(self._name))

    async def _ask(self, runtime: Runtime, operation: Callable[[Store], Awaitable[T]]) -> T:
        engine = self._engine
        try:
            await engine.reach(runtime)
            return await operation(runtime.store)
        except BackendUnavailable as error:
            engine.link.failed(error)
            raise BackendUnavailable(*error.args) from None
