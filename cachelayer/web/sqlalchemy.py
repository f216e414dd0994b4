"""Invalidation when an SQLAlchemy session's transaction ends."""

from contextlib import AbstractContextManager
from typing import Any

from sqlalchemy import event
from sqlalchemy.orm import Session
from sqlalchemy.util.concurrency import await_only, in_greenlet

from cachelayer.backend import run
from cachelayer.cache import Cache
from cachelayer.core.invalidation import Postponed, postponing
from cachelayer.errors import ConfigError

__all__ = ["on_commit"]

_PENDING = "cachelayer.pending"


def on_commit(cache: Cache, session: Any, *, wait: bool = False) -> AbstractContextManager[None]:
    """Hold the block's invalidations until the session's transaction ends. It may be an `AsyncSession`.

    They go after a rollback too, as something may have been cached from the rows that it undid.
    """
    engine, session = (
        cache._engine,
        session() if hasattr(session, "registry") and callable(session) else session,
    )
    blocking = getattr(session, "sync_session", session)
    if not isinstance(blocking, Session):
        raise ConfigError(f"on_commit takes a Session or an AsyncSession, not {type(session).__name__}")

    def send_all(_: Session, transaction: Any) -> None:
        for send in blocking.info.pop(_PENDING, ()) if transaction.parent is None else ():
            send()

    def schedule(send: Postponed) -> None:
        if not blocking.in_transaction():
            run(send(engine.blocking))
            return
        if not blocking.info.get(_PENDING + ".listening"):
            blocking.info[_PENDING + ".listening"] = True
            event.listen(blocking, "after_transaction_end", send_all)
        blocking.info.setdefault(_PENDING, []).append(
            lambda: await_only(send(engine.asyncio)) if in_greenlet() else run(send(engine.blocking))
        )

    return postponing(engine, wait, schedule)
