"""Invalidation on commit."""

from contextlib import AbstractContextManager

from django.db import transaction

from cachelayer.backend import run
from cachelayer.cache import Cache
from cachelayer.core.invalidation import Postponed, postponing
from cachelayer.errors import BackendUnavailable


def on_commit(cache: Cache, *, using: str | None = None, wait: bool = False) -> AbstractContextManager[None]:
    """Hold the block's invalidations until the transaction commits. Outside one, they go when it ends."""
    engine = cache._engine

    def schedule(send: Postponed) -> None:
        connection = transaction.get_connection(using)
        if not connection.in_atomic_block:
            run(send(engine.blocking))
            return
        failures: list[BackendUnavailable] = []

        def send_now() -> None:
            try:
                run(send(engine.blocking))
            except BackendUnavailable as error:
                failures.append(error)

        def raise_failure() -> None:
            if failures:
                raise failures.pop()

        # A hook that raises cancels those after it, and others may read the cache. So all sends come first.
        connection.on_commit(send_now)
        connection.run_on_commit.insert(0, connection.run_on_commit.pop())
        connection.on_commit(raise_failure)

    return postponing(engine, wait, schedule)
