"""Every use of SQLAlchemy's private API."""

import sys
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from sqlalchemy.orm import Session
from sqlalchemy.util import concurrency

from cachelayer.backend import run
from cachelayer.core.engine import Engine
from cachelayer.runtime.runtimes import Runtime

T = TypeVar("T")

_await: Any = getattr(concurrency, "await_", None) or concurrency.await_only  # It has the new name since 2.1.
greenlet_spawn: Any = concurrency.greenlet_spawn
"""Runs a blocking function that may use an async driver."""


def run_flow(engine: Engine, flow: Callable[[Runtime], Coroutine[Any, Any, T]]) -> T:
    """Use the cache from inside SQLAlchemy, without blocking the loop of an async session."""
    # Only an async engine brings greenlet, without which `in_greenlet` raises.
    if sys.modules.get("greenlet") and concurrency.in_greenlet():
        return _await(flow(engine.asyncio))  # type: ignore[no-any-return]
    return run(flow(engine.blocking))


def pooled_connection(context: Any) -> Any:
    return context._dbapi_connection


def is_from_pool(connection: Any) -> bool:
    """False while the dialect sets itself up on the first connection."""
    return hasattr(connection, "_pool")


def new_connection(engine: Any) -> Any:
    """The driver's own, made as the pool would make it."""
    return engine.pool._invoke_creator(None)


def has_unflushed_changes(session: Session) -> bool:
    return not session._is_clean()


def wrap_identity_lookups(wrap: Callable[[Any], Any]) -> None:
    """`Session.get`, many-to-one lazy loads, and each row of a query look in the identity map this way."""
    with Session() as session:
        cls = type(session.identity_map)
    cls.get = wrap(cls.get)  # type: ignore[method-assign]
