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
        transaction.on_commit(lambda: run(send(engine.blocking)), using)

    return postponing(engine, wait, schedule)
