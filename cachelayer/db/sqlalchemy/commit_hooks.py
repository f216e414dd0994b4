"""Invalidation when an SQLAlchemy session's transaction ends."""

from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from sqlalchemy import event
from sqlalchemy.orm import Session

from cachelayer.backend import run
from cachelayer.cache import Cache
from cachelayer.core.invalidation import Postponed, postponing
from cachelayer.db.sqlalchemy.internals import run_flow
from cachelayer.errors import ConfigError

_PENDING = "cachelayer.pending"


def on_commit(cache: Cache, session: Any, *, wait: bool = False) -> AbstractContextManager[None]:
    """Hold the invalidations made in a `with` block until the session's transaction ends.

    They are sent after a rollback too, because something may have been cached from the rows that it undid.
    Outside a transaction, they are sent when the block ends.

    Args:
        cache: The cache whose invalidations are held.
        session: A `Session`, an `AsyncSession` or a scoped session.
        wait: Send each invalidation with `wait=True`, so that every process has seen it.

    Returns:
        A context manager.

    Raises:
        ConfigError: `session` is not a session.
    """
    engine, session = (
        cache._engine,
        session() if hasattr(session, "registry") and callable(session) else session,
    )
    blocking = getattr(session, "sync_session", session)
    if not isinstance(blocking, Session):
        raise ConfigError(f"on_commit takes a Session or an AsyncSession, not {type(session).__name__}")

    def send_all(_: Session, transaction: Any) -> None:
        with ExitStack() as sending:  # One that isn't confirmed doesn't stop the rest.
            for send in blocking.info.pop(_PENDING, ()) if transaction.parent is None else ():
                sending.callback(send)

    def schedule(send: Postponed) -> None:
        if not blocking.in_transaction():
            run(send(engine.blocking))
            return
        if not blocking.info.get(_PENDING + ".listening"):
            blocking.info[_PENDING + ".listening"] = True
            event.listen(blocking, "after_transaction_end", send_all)
        blocking.info.setdefault(_PENDING, []).append(partial(run_flow, engine, send))

    return postponing(engine, wait, schedule)
