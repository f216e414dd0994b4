"""Invalidation on commit."""

from contextlib import AbstractContextManager

from django.db import transaction

from cachelayer.backend import run
from cachelayer.cache import Cache
from cachelayer.core.invalidation import Postponed, postponing


def on_commit(cache: Cache, *, using: str | None = None, wait: bool = False) -> AbstractContextManager[None]:
    """Hold the block's invalidations until the transaction commits. Outside one, they go when it ends."""
    engine = cache._engine

    def schedule(send: Postponed) -> None:
        connection = transaction.get_connection(using)
        if not connection.in_atomic_block:
            run(send(engine.blocking))
            return
        connection.on_commit(lambda: run(send(engine.blocking)))
        # First, since a hook that raises cancels those after it, and others may read the cache.
        connection.run_on_commit.insert(0, connection.run_on_commit.pop())

    return postponing(engine, wait, schedule)
