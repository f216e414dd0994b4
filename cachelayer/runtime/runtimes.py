"""What differs between sync and async callers.

Each flow is written once, as a coroutine over a `Runtime`. The blocking runtime never suspends, so `run`
takes a flow to its end without an event loop.
"""

import asyncio
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from inspect import isawaitable
from typing import Any, TypeVar

from cachelayer.backend import Raised, run
from cachelayer.backend.threaded import in_pool
from cachelayer.runtime import cleanup, process, threads
from cachelayer.runtime.load_context import context_of_its_own

T = TypeVar("T")


class Signal:
    """A one-time event that threads, and tasks of any loop, can wait for."""

    __slots__ = ("is_set", "wakers")

    def __init__(self) -> None:
        self.is_set = False
        self.wakers: set[Callable[[], object]] = set()

    def set(self) -> None:
        # No lock: a waiter adds its waker and then checks the flag, and this does the reverse.
        self.is_set = True
        if self.wakers:
            for wake in self.wakers.copy():
                wake()


class Runtime(ABC):
    @abstractmethod
    def loop(self) -> asyncio.AbstractEventLoop | None:
        """The event loop that goes on running while this caller waits."""

    @abstractmethod
    async def wait(self, signal: Signal, timeout: float) -> None:
        """Return when the signal is set, or the time is up."""

    @abstractmethod
    async def sleep(self, seconds: float) -> None: ...

    @abstractmethod
    async def call(self, loader: Callable[[], Any]) -> Any: ...

    @abstractmethod
    async def offload(self, work: Callable[[], None]) -> None:
        """Do work that blocks."""

    @abstractmethod
    def raisable(self, error: BaseException) -> BaseException:
        """The form in which a flow raises a loader's error."""

    @abstractmethod
    async def detach(self, flow: Coroutine[Any, Any, T], done: Callable[[], None]) -> T:
        """Run a flow that goes on if this caller is cancelled. Call `done` however it ends."""

    async def see_through(self, work: Awaitable[T]) -> T:
        """Await work that runs in a thread. A cancellation, which can't stop it, waits for its end."""
        return await work

    @abstractmethod
    def spawn(self, flow: Coroutine[Any, Any, None], done: Callable[[], None]) -> None:
        """Begin a flow that cleans up as a request does. Call `done` however it ends."""

    def spawn_here(self, flow: Coroutine[Any, Any, None], done: Callable[[], None]) -> None:
        """`spawn`, for a flow that the caller will wait for. A uWSGI master leaves others to its workers."""
        self.spawn(flow, done)

    @abstractmethod
    async def clean_up(self) -> None:
        """In a spawned flow that goes on, release what the app's code has taken so far."""


class BlockingRuntime(Runtime):
    def loop(self) -> None:
        return None

    async def wait(self, signal: Signal, timeout: float) -> None:
        event = threading.Event()
        signal.wakers.add(event.set)
        try:
            if not signal.is_set:
                event.wait(timeout)
        finally:
            signal.wakers.discard(event.set)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    async def call(self, loader: Callable[[], Any]) -> Any:
        try:
            return loader()
        except StopIteration as error:
            raise Raised(error) from None

    async def offload(self, work: Callable[[], None]) -> None:
        work()

    def raisable(self, error: BaseException) -> BaseException:
        return Raised(error) if isinstance(error, StopIteration) else error

    async def detach(self, flow: Coroutine[Any, Any, T], done: Callable[[], None]) -> T:
        try:
            return await flow
        finally:
            done()

    def spawn(self, flow: Coroutine[Any, Any, None], done: Callable[[], None]) -> None:
        begin = partial(self.spawn_here, flow, done)
        if process.is_uwsgi_master():
            threads.leave_to_workers(partial(context_of_its_own().run, begin), flow.close)
        else:
            begin()

    def spawn_here(self, flow: Coroutine[Any, Any, None], done: Callable[[], None]) -> None:
        def as_request() -> None:
            try:
                with cleanup.thread_as_request():
                    run(flow)
            finally:
                done()

        try:
            threads.start(partial(context_of_its_own().run, as_request), "cachelayer-job")
        except RuntimeError:  # Out of threads, or the interpreter is exiting.
            flow.close()
            done()

    async def clean_up(self) -> None:
        cleanup.release_connections()


class AsyncioRuntime(Runtime):
    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()  # A loop holds its tasks weakly.

    def loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.get_running_loop()

    async def wait(self, signal: Signal, timeout: float) -> None:
        loop, thread = asyncio.get_running_loop(), threading.get_ident()
        future: asyncio.Future[None] = loop.create_future()

        def wake() -> None:
            if threading.get_ident() != thread:
                with suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(wake)
            elif not future.done() and not loop.is_closed():
                future.set_result(None)

        timer = loop.call_later(timeout, wake)
        signal.wakers.add(wake)
        try:
            if not signal.is_set:
                await future
        finally:
            timer.cancel()
            signal.wakers.discard(wake)

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def call(self, loader: Callable[[], Any]) -> Any:
        result = loader()
        return await result if isawaitable(result) else result

    async def offload(self, work: Callable[[], None]) -> None:
        await in_pool(None, work)

    def raisable(self, error: BaseException) -> BaseException:
        return error

    async def detach(self, flow: Coroutine[Any, Any, T], done: Callable[[], None]) -> T:
        task = self._keep(asyncio.create_task(flow), done)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:  # The caller's request may have cleaned up before the flow ends.
            task.add_done_callback(self._clean_up_after)
            raise

    def _clean_up_after(self, task: asyncio.Task[Any]) -> None:
        if not task.cancelled() and cleanup.task_has_connections():
            self._keep(asyncio.create_task(self.clean_up()), lambda: None)

    def spawn(self, flow: Coroutine[Any, Any, None], done: Callable[[], None]) -> None:
        async def as_request() -> None:
            with cleanup.task_as_request():
                await flow

        task = asyncio.create_task(as_request(), context=context_of_its_own())
        task.add_done_callback(lambda _: flow.close())  # It may be cancelled before it begins.
        self._keep(task, done)

    async def clean_up(self) -> None:
        await cleanup.release_task_connections()

    async def see_through(self, work: Awaitable[T]) -> T:
        future = asyncio.ensure_future(work)
        try:
            return await asyncio.shield(future)
        finally:
            while not future.done():
                with suppress(asyncio.CancelledError):
                    await asyncio.wait([future])

    def _keep(self, task: asyncio.Task[T], done: Callable[[], None]) -> asyncio.Task[T]:
        def finished(task: asyncio.Task[T]) -> None:
            self._tasks.discard(task)
            done()

        self._tasks.add(task)
        task.add_done_callback(finished)
        return task
