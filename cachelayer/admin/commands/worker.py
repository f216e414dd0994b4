"""The command `worker`, which flushes one of the app's `WriteBehind` tables."""

import asyncio
import signal
from contextlib import suppress
from typing import Any

from cachelayer.admin.commands.invocation import Invocation, import_object
from cachelayer.errors import BackendUnavailable
from cachelayer.strategies.writing.behind import WriteBehind

_WORKER_REPORTS_EVERY = 10.0


def worker(invocation: Invocation) -> int:
    asyncio.run(_work(invocation, import_object(invocation.arguments.table, WriteBehind)))
    return 0


async def _work(invocation: Invocation, table: WriteBehind[Any, Any]) -> None:
    """On a signal, save what has been acknowledged, and stop."""
    stop, running = asyncio.Event(), asyncio.create_task(table.aio.run())
    running.add_done_callback(lambda _: stop.set())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    await table._engine.shared.warm_up(table._engine.asyncio)  # So that it answers requests for statistics.
    shown = None
    while not stop.is_set():
        with suppress(BackendUnavailable):
            backlog = await table.aio.backlog()
            if shown != (shown := (backlog.writes, backlog.dead_letters)):
                invocation.console.note("unsaved writes: {:,}; dead letters: {:,}".format(*shown))
        with suppress(TimeoutError):
            await asyncio.wait_for(stop.wait(), _WORKER_REPORTS_EVERY)
    with invocation.console.progress("saving the last writes"):
        await table.aio.close()
    await running
