"""An async store or journal made from a blocking one, for client libraries without asyncio."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar, cast

from cachelayer.backend import Found, Slot, Store, run
from cachelayer.backend.journal import Journal

S = TypeVar("S", Store, Journal)

_THREADS = 8

_Reads = list[tuple[Slot, "asyncio.Future[Found | None]"]]


def in_threads(store: S) -> S:
    """Run each operation in a worker thread. The reads of one tick of a loop go as one `read_many`."""
    return cast(S, _Threaded(store))


class _Threaded:
    def __init__(self, store: Any) -> None:
        self._store = store
        # Not the loop's own pool, which loaders may fill.
        self._pool = ThreadPoolExecutor(_THREADS, "cachelayer")
        self._reads: dict[asyncio.AbstractEventLoop, _Reads] = {}

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        return partial(self._submit, getattr(self._store, name))

    def _submit(
        self, operation: Callable[..., Coroutine[Any, Any, Any]], *args: Any
    ) -> "asyncio.Future[Any]":
        return asyncio.get_running_loop().run_in_executor(self._pool, lambda: run(operation(*args)))

    def read(self, slot: Slot) -> Awaitable[Found | None]:
        loop = asyncio.get_running_loop()
        if loop not in self._reads:
            self._reads[loop] = []
            loop.call_soon(self._send_reads, loop)
        future = loop.create_future()
        self._reads[loop].append((slot, future))
        return future

    def _send_reads(self, loop: asyncio.AbstractEventLoop) -> None:
        reads = self._reads.pop(loop)
        self._submit(self._store.read_many, [slot for slot, _ in reads]).add_done_callback(
            partial(_answer, reads)
        )

    def close(self) -> None:
        pool, self._pool = self._pool, ThreadPoolExecutor(_THREADS, "cachelayer")
        pool.shutdown()
        self._store.close()


def _answer(reads: _Reads, batch: "asyncio.Future[list[Found | None]]") -> None:
    error = batch.exception()
    for index, (_, future) in enumerate(reads):
        if not future.done():
            future.set_exception(error) if error else future.set_result(batch.result()[index])
