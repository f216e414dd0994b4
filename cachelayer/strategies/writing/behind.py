"""Write-behind: the journal first, and the database later."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Self

from cachelayer.backend import run
from cachelayer.core.engine import CacheLike
from cachelayer.core.policy import Ttl
from cachelayer.errors import ConfigError
from cachelayer.strategies.writing.flusher import Plan
from cachelayer.strategies.writing.journals import journal_opener
from cachelayer.strategies.writing.queue import Backlog, DeadLetter, Intake, Queue
from cachelayer.strategies.writing.rows import AsyncTable, Callback, K, RowTags, Table, V, read_shape
from cachelayer.units import Duration, to_positive, to_seconds

_MAX_BATCH_SIZE = 10_000


class WriteBehind(Table[K, V]):
    """Acknowledges a write once it is in a journal, and saves it later, in a batch, at least once.

    `save_many(values)` takes a dict, and `delete_many(keys)` a list. Both must have committed when they
    return, and be safe to repeat.
    """

    _rows: Queue

    def __init__(
        self,
        cache: CacheLike,
        name: str,
        *,
        load: Callable[[K], V | Awaitable[V | None] | None],
        save_many: Callable[[dict[K, V]], object],
        delete_many: Callable[[list[K]], object] | None = None,
        ttl: Ttl,
        tags: RowTags = None,
        journal: str | None = None,
        accept_loss: bool = False,
        batch_size: int = 500,
        max_delay: Duration = 1,
        max_pending: int = 1_000_000,
        max_wait: Duration = 10,
        max_attempts: int = 5,
        background: bool = True,
    ) -> None:
        if not isinstance(background, bool):
            raise ConfigError("background must be True or False")
        if (batch_size := to_positive(batch_size, "batch_size")) > _MAX_BATCH_SIZE:
            raise ConfigError(f"batch_size can be {_MAX_BATCH_SIZE} at most")
        shape, max_pending = read_shape(cache, name, load, ttl, tags), to_positive(max_pending, "max_pending")
        plan = Plan(
            name,
            Callback(save_many, "save_many", "values"),
            None if delete_many is None else Callback(delete_many, "delete_many", "keys"),
            min(batch_size, max_pending),
            to_seconds(max_delay, "max_delay"),
            to_positive(max_attempts, "max_attempts"),
        )
        intake = Intake(max_pending, to_seconds(max_wait, "max_wait"), background)
        rows = Queue(shape, plan, intake, journal_opener(shape.engine, name, journal, accept_loss))
        super().__init__(rows)
        self.aio: AsyncWriteBehind[K, V] = AsyncWriteBehind(rows)

    def flush(self, timeout: Duration = 60) -> bool:
        """Wait until every write acknowledged so far is saved.

        Returns:
            False if there are dead letters, or writes that only another release can read.
        """
        return run(self._rows.flush(self._engine.blocking, timeout))

    def run(self) -> None:
        """Be a worker: flush until `close`."""
        run(self._rows.work(self._engine.blocking))

    def backlog(self) -> Backlog:
        return run(self._rows.backlog(self._engine.blocking))

    def dead_letters(self, limit: int = 1000) -> list[DeadLetter]:
        return run(self._rows.dead_letters(self._engine.blocking, limit))

    def replay(self, keys: Iterable[K] | None = None) -> int:
        """Put these keys' dead letters, or all, back in the queue. Return how many there were."""
        return run(self._rows.remove_dead(self._engine.blocking, keys, replay=True))

    def discard(self, keys: Iterable[K] | None = None) -> int:
        """Drop these keys' dead letters, or all, for good."""
        return run(self._rows.remove_dead(self._engine.blocking, keys, replay=False))

    def close(self, timeout: Duration = 60) -> None:
        """Flush, unless that is left to a worker, and stop. What is unsaved stays in the journal."""
        run(self._rows.close(self._engine.blocking, timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aio.close()


class AsyncWriteBehind(AsyncTable[K, V]):
    """`WriteBehind`'s methods, awaited."""

    _rows: Queue

    async def flush(self, timeout: Duration = 60) -> bool:
        return await self._rows.flush(self._engine.asyncio, timeout)

    async def run(self) -> None:
        await self._rows.work(self._engine.asyncio)

    async def backlog(self) -> Backlog:
        return await self._rows.backlog(self._engine.asyncio)

    async def dead_letters(self, limit: int = 1000) -> list[DeadLetter]:
        return await self._rows.dead_letters(self._engine.asyncio, limit)

    async def replay(self, keys: Iterable[K] | None = None) -> int:
        return await self._rows.remove_dead(self._engine.asyncio, keys, replay=True)

    async def discard(self, keys: Iterable[K] | None = None) -> int:
        return await self._rows.remove_dead(self._engine.asyncio, keys, replay=False)

    async def close(self, timeout: Duration = 60) -> None:
        await self._rows.close(self._engine.asyncio, timeout)
