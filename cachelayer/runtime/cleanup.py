"""What a web framework releases at the end of a request, for the app's code that runs outside one.

A framework that the app hasn't imported has nothing to release, and isn't imported here.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import copy_context
from typing import Any, TypeVar

from cachelayer.runtime import process

T = TypeVar("T")


@contextmanager
def thread_as_request() -> Iterator[None]:
    """Around all the work of a thread of ours."""
    owner = process.Owner()
    try:
        with _flask_context():
            yield
    finally:
        if owner.is_this_process():
            _close_connections()


@contextmanager
def task_as_request() -> Iterator[None]:
    """Around all the work of a task of ours, which has a copy of its caller's context.

    Django runs a task's queries in a thread that belongs to the request. The task gets one of its own.
    """
    if "django.db" not in sys.modules:
        with _flask_context():
            yield
        return
    from asgiref.sync import AsyncToSync, SyncToAsync, ThreadSensitiveContext

    for variable, value in copy_context().items():
        if variable.name == "asgiref.local" and type(value) is dict:  # asgiref 3.8 shares it with the caller.
            variable.set(dict(value))
    AsyncToSync.executors.current = None
    SyncToAsync.thread_sensitive_context.set(context := ThreadSensitiveContext())
    try:
        with _flask_context():
            yield
    finally:
        if executor := SyncToAsync.context_to_thread_executor.pop(context, None):
            executor.submit(_close_connections)
            executor.shutdown(wait=False)


def call_as_request(function: Callable[[], T]) -> T:
    """In a pool's thread, which goes on to other work."""
    release_connections()
    try:
        return function()
    finally:
        release_connections()


def release_connections() -> None:
    """Close those of this thread's connections that are broken or past `CONN_MAX_AGE`, as pooled ones are."""
    for connection in _connections():
        if not connection.in_atomic_block:
            connection.close_if_unusable_or_obsolete()
            connection.queries_log.clear()


def task_has_connections() -> bool:
    """Whether Django has a thread for the queries of this task's request."""
    if "django.db" not in sys.modules:
        return False
    from asgiref.sync import SyncToAsync

    return SyncToAsync.thread_sensitive_context.get(None) in SyncToAsync.context_to_thread_executor


async def release_task_connections() -> None:
    """`release_connections`, in that thread."""
    if task_has_connections():
        from asgiref.sync import sync_to_async

        await sync_to_async(release_connections)()


def _close_connections() -> None:
    """The thread is ending, so even a persistent connection has no further use."""
    for connection in _connections():
        connection.close()


def _connections() -> list[Any]:
    """Django's, of this thread. A pool gets one back only when its thread closes it."""
    connections = getattr(sys.modules.get("django.db"), "connections", None)
    if connections is None or not sys.modules["django.conf"].settings.configured:
        return []
    return list(connections.all(initialized_only=True))


def _flask_context() -> AbstractContextManager[None]:
    flask = sys.modules.get("flask")
    return _own_app_context(flask) if flask and flask.has_app_context() else nullcontext()


@contextmanager
def _own_app_context(flask: Any) -> Iterator[None]:
    """Extensions keep a session or a connection for each app context, and release it in its teardown."""
    attributes = _Overlay(flask.g._get_current_object())
    with flask.current_app.app_context() as context:
        attributes.update(vars(context.g))
        object.__setattr__(context.g, "__dict__", attributes)
        try:
            yield
        finally:
            attributes.beneath = None  # What is the caller's is left to the caller's teardown.


class _Overlay(dict[str, Any]):
    """The attributes of a `g` through which those of the caller's `g` can be read."""

    def __init__(self, beneath: object) -> None:
        self.beneath = beneath

    def __missing__(self, name: str) -> Any:
        return getattr(self.beneath, "__dict__", {})[name]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or name in getattr(self.beneath, "__dict__", ())

    def get(self, name: str, default: Any = None) -> Any:
        try:
            return self[name]
        except KeyError:
            return default

    def setdefault(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else super().setdefault(name, default)
