"""Reports what Django's connections do to the caches that follow them.

Django has no signal for a commit or a rollback, and its execute wrappers are set on one thread's connection
at a time. So the methods are wrapped in their classes, once, when the first cache follows.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from django.db import connections
from django.db.backends.base.base import NO_DB_ALIAS, BaseDatabaseWrapper
from django.db.transaction import Atomic

from cachelayer.core.engine import Engine
from cachelayer.db.cursors import FetchedCursor
from cachelayer.db.dialects import DIALECTS
from cachelayer.db.django import internals
from cachelayer.db.django.cursor_methods import wrap_cursor_methods
from cachelayer.db.link import Link, text_of
from cachelayer.db.watch import Watch


class Follower(Protocol):
    def watch(self, connection: Any) -> Watch | None: ...
    def let_go(self) -> None: ...


class DjangoLink(Link):
    def __init__(self, wrapper: Any) -> None:
        self.wrapper, self._is_sqlite = wrapper, wrapper.vendor == "sqlite"
        self.followers: tuple[Follower, ...] = ()
        self.name: object = None
        self.watches: list[Watch] = []

    @property
    def connection(self) -> Any:
        return self.wrapper.connection

    def in_transaction(self) -> bool:
        wrapper = self.wrapper
        if wrapper.atomic_blocks and internals.is_of_test_case(wrapper.atomic_blocks[-1]):
            return False
        if self._is_sqlite:
            return wrapper.connection is not None and bool(wrapper.connection.in_transaction)
        return not wrapper.autocommit

    def is_in_test(self) -> bool:
        return any(map(internals.is_of_test_case, self.wrapper.atomic_blocks[:1]))

    def close(self) -> None:
        self.wrapper.close()


class _TransactionsOf:
    """Follows transactions for a cache that may have no tracker."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine

    def watch(self, connection: Any) -> Watch:
        return Watch(self.engine, DIALECTS.get(connection.vendor), None)

    def let_go(self) -> None:
        pass


_followers: tuple[Follower, ...] = ()


def follow_transactions(engine: Engine) -> None:
    add_follower(_TransactionsOf(engine))


def add_follower(follower: Follower) -> None:
    global _followers
    _install()
    _followers = (*_followers, follower)
    for wrapper in connections.all(initialized_only=True):
        _link(wrapper)  # An invalidation may come before the open transaction's next statement.


def remove_follower(follower: Follower) -> None:
    global _followers
    _followers = tuple(each for each in _followers if each is not follower)


def _link(wrapper: Any) -> DjangoLink:
    link: DjangoLink | None = wrapper.__dict__.get("_cachelayer")
    if link is None:
        link = wrapper._cachelayer = DjangoLink(wrapper)
        wrap_cursor_methods(_reporting_block)  # The backend's own cursor class is imported by now.
    if link.followers is not _followers or link.name != wrapper.settings_dict["NAME"]:  # Tests change it.
        _renew_watches(link)
    return link


def _renew_watches(link: DjangoLink) -> None:
    wrapper, old = link.wrapper, {watch.engine: watch for watch in link.watches}
    link.followers, link.name = _followers, wrapper.settings_dict["NAME"]
    if wrapper.alias == NO_DB_ALIAS:  # It creates, copies and drops databases, which must have no connection.
        for follower in link.followers:
            follower.let_go()
        return
    watches: dict[Engine, Watch] = {}
    for follower in link.followers:
        if (watch := follower.watch(wrapper)) and (watch.database or watch.engine not in watches):
            watches[watch.engine] = watch
    link.watches = []
    for engine, watch in watches.items():
        if engine in old and old[engine].database is watch.database:
            watch = old[engine]
        elif wrapper.in_atomic_block and link.in_transaction():
            watch.assume_anything()
        link.watches.append(watch)


def _report(cursor: Any, sql: Any, parameters: Any, many: bool, execute: Callable[[], Any]) -> Any:
    link = _link(cursor.db)
    if type(cursor.cursor) is FetchedCursor:
        cursor.cursor = cursor.cursor.wrapped
    if type(sql) is not str:
        sql = text_of(sql, link.connection)
    style, writes = None if parameters is None else "format", []
    for watch in link.watches:
        if (write := watch.before(link, sql, None if many else parameters, style)) is not None:
            writes.append((watch, write))
    if not writes:
        return execute()
    rows = None
    try:
        result = execute()
        if (
            cursor.db.vendor == "sqlite"
            and cursor.cursor.description
            and any(w.tables or w.anything for _, w in writes)
        ):
            with cursor.db.wrap_database_errors:
                result = cursor.cursor = FetchedCursor(cursor.cursor)
        rows = cursor.cursor.rowcount
        return result
    finally:
        for watch, write in writes:
            watch.after(link, sql, write, rows)


def _reporting(execute: Any, many: bool) -> Callable[..., Any]:
    @functools.wraps(execute)
    def wrapper(cursor: Any, sql: Any, parameters: Any, *rest: Any) -> Any:
        return _report(cursor, sql, parameters, many, lambda: execute(cursor, sql, parameters, *rest))

    return wrapper


@contextmanager
def _reporting_block(cursor: Any, sql: str, parameters: Any) -> Iterator[None]:
    """For the calls that don't go through `execute`."""
    link, rows = _link(cursor.db), None
    style = None if parameters is None else "format"
    writes = [(watch, watch.before(link, sql, parameters, style)) for watch in link.watches]
    try:
        yield
        rows = -1
    finally:
        for watch, write in writes:
            if write is not None:
                watch.after(link, sql, write, rows)


@functools.cache
def _install() -> None:
    base: Any = BaseDatabaseWrapper
    commit, rollback, close, set_autocommit = base.commit, base.rollback, base.close, base.set_autocommit
    leave_atomic = Atomic.__exit__

    @functools.wraps(commit)
    def commit_and_report(wrapper: Any) -> None:
        link, has_committed = _link(wrapper), False
        wrapper.validate_no_atomic_block()
        try:
            commit(wrapper)
            has_committed = True
        finally:
            for watch in link.watches:
                watch.end(link, has_committed, is_in_doubt=not has_committed)

    def ending(undo: Callable[[Any], None]) -> Callable[[Any], None]:
        @functools.wraps(undo)
        def undo_and_report(wrapper: Any) -> None:
            if undo is rollback:
                wrapper.validate_no_atomic_block()
            try:
                undo(wrapper)
            finally:
                for watch in ((link := wrapper.__dict__.get("_cachelayer")) and link.watches) or ():
                    watch.end(link, committed=False)
                    watch.roll_back_test(link)

        return undo_and_report

    @functools.wraps(set_autocommit)
    def set_autocommit_and_report(wrapper: Any, autocommit: bool, *args: Any, **kwargs: Any) -> None:
        link = _link(wrapper)
        set_autocommit(wrapper, autocommit, *args, **kwargs)
        for watch in link.watches:
            if not autocommit:
                watch.begin()
            elif watch.transaction:  # MySQL and SQLite commit when autocommit is turned on.
                watch.end(link, committed=False, is_in_doubt=True)

    @functools.wraps(leave_atomic)
    def leave_atomic_and_report(atomic: Any, *exception: Any) -> None:
        leave_atomic(atomic, *exception)
        link = _link(connections[atomic.using or "default"])
        for watch in link.watches if link.is_in_test() else ():
            watch.check_for_end(link)

    base.commit, base.set_autocommit = commit_and_report, set_autocommit_and_report
    base.rollback, base.close = ending(rollback), ending(close)
    Atomic.__exit__ = leave_atomic_and_report  # type: ignore[method-assign]
    internals.wrap_statements(_reporting)
