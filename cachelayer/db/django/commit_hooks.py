"""Invalidation on commit.

An app's commit hook may read the cache, or raise and so cancel the hooks after it. Invalidations must
therefore go first. They can't be moved to the front of Django's list, because `captureOnCommitCallbacks`
slices it by index. Instead each hook stays in its place, and sends the invalidations after it before it runs.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from itertools import count
from typing import Any

from django.db import transaction

from cachelayer.backend import run
from cachelayer.cache import Cache
from cachelayer.core.invalidation import Postponed, postponing

_numbers = count()


def on_commit(cache: Cache, *, using: str | None = None, wait: bool = False) -> AbstractContextManager[None]:
    """Hold the invalidations made in a `with` block until the transaction commits.

    They are sent before the transaction's other commit hooks run. Outside a transaction, they are sent when
    the block ends.

    Args:
        cache: The cache whose invalidations are held.
        using: The alias of the database, if it isn't the default one.
        wait: Send each invalidation with `wait=True`, so that every process has seen it.

    Returns:
        A context manager.
    """
    engine = cache._engine

    def schedule(send: Postponed) -> None:
        connection = transaction.get_connection(using)
        if connection.in_atomic_block:
            _register(connection, _Invalidation(lambda: run(send(engine.blocking))))
        else:
            run(send(engine.blocking))

    return postponing(engine, wait, schedule)


class _Invalidation:
    """Sent ahead of the hooks. Its own hook only raises the failure, so that the others are still sent."""

    def __init__(self, send: Callable[[], object]) -> None:
        self.number = next(_numbers)
        self._send = send
        self._failure: Exception | None = None

    def send(self) -> None:
        try:
            self._send()
        except Exception as error:
            self._failure = error

    def raise_failure(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure


class _Unsent:
    """One transaction's invalidations. They are held weakly, so a savepoint's rollback drops them."""

    def __init__(self, connection: Any) -> None:
        self._connection = connection
        # What a test runs inside the transaction must be sent again if the transaction then commits.
        self._for_tests: list[tuple[int, weakref.ref[_Invalidation]]] = []
        self._for_commit: list[tuple[int, weakref.ref[_Invalidation]]] = []

    def add(self, invalidation: _Invalidation) -> None:
        for unsent in (self._for_tests, self._for_commit):
            unsent.append((invalidation.number, weakref.ref(invalidation)))

    def send_from(self, number: int) -> None:
        unsent = self._for_tests if self._connection.in_atomic_block else self._for_commit
        while unsent and unsent[-1][0] >= number:
            if invalidation := unsent.pop()[1]():
                invalidation.send()


class _Hook:
    """Stands in for a hook. A test that captures it can still compare it and read its attributes."""

    def __init__(self, hook: Callable[[], object], unsent: _Unsent, next_invalidation: int) -> None:
        self.__wrapped__, self.unsent, self._next_invalidation = hook, unsent, next_invalidation

    def __call__(self) -> object:
        self.unsent.send_from(self._next_invalidation)
        return self.__wrapped__()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __eq__(self, other: object) -> bool:
        return self.__wrapped__ == other

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


def _register(connection: Any, invalidation: _Invalidation) -> None:
    connection.on_commit(invalidation.raise_failure)
    hooks = connection.run_on_commit  # Private to Django: a list of (savepoints, hook, robust).
    first_new = len(hooks) - 1
    while first_new and not isinstance(hooks[first_new - 1][1], _Hook):
        first_new -= 1
    unsent = hooks[first_new - 1][1].unsent if first_new else _Unsent(connection)
    unsent.add(invalidation)
    hooks[first_new:] = [
        (savepoints, _Hook(hook, unsent, invalidation.number), *rest)
        for savepoints, hook, *rest in hooks[first_new:]
    ]
