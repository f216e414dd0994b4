"""What a session holds that its connection hasn't seen: unflushed changes, and the identity map."""

import functools
import weakref
from collections.abc import Callable, Collection, Iterator
from typing import Any, Protocol

from sqlalchemy import event
from sqlalchemy.orm import Session

from cachelayer.db.sqlalchemy import internals
from cachelayer.db.sqlalchemy.connections import Reporter
from cachelayer.runtime import transactions
from cachelayer.runtime.load_context import current_load, note_input, running
from cachelayer.runtime.transactions import Transaction
from cachelayer.serialization.table_names import ANY_READ

_OPEN = "cachelayer.transactions"


class Follower(Protocol):
    @property
    def tier(self) -> object: ...
    def covers(self, session: Session) -> bool: ...


followers: list[Follower] = []


class SessionTransaction(Transaction):
    """A session begins before it has a connection, and may have changes that it flushes later."""

    __slots__ = ("_session", "on_connections")

    def __init__(self, tier: object, session: Session) -> None:
        super().__init__(tier)
        self._session = weakref.ref(session, lambda _: self.end())
        self.on_connections: list[Transaction] = []
        self.watch()

    def hides(self, names: Collection[bytes]) -> bool:
        session = self._session()
        if session is not None and ANY_READ in names and internals.has_unflushed_changes(session):
            return True
        return any(each in transactions.watched and each.hides(names) for each in self.on_connections)

    def resend(self, names: Collection[bytes], wait: bool) -> None:
        super().resend(names, wait)  # For the connections that it takes later.
        for each in self.on_connections:
            each.resend(names, wait)


def _begin(session: Session, transaction: Any) -> None:
    if transaction.parent is None:
        tiers = {follower.tier for follower in followers if follower.covers(session)}
        session.info[_OPEN] = [SessionTransaction(tier, session) for tier in tiers]


def _connect(session: Session, _: object, connection: Any) -> None:
    reporter = Reporter.find(connection)
    for watch in link.watches if reporter and (link := reporter.link(connection.connection)) else ():
        for own in session.info.get(_OPEN, ()):
            if own.tier is watch.engine.local and (transaction := watch.begin()) not in own.on_connections:
                transaction.resend(own.invalidated, own.wait)
                own.on_connections.append(transaction)


def _end(session: Session, transaction: Any) -> None:
    for each in session.info.pop(_OPEN, ()) if transaction.parent is None else ():
        each.end()


def _join(argument: Any) -> None:
    for each in _open_transactions(argument):
        each.join()


def _open_transactions(argument: Any) -> Iterator[Transaction]:
    if isinstance(session := getattr(argument, "__dict__", {}).get("sync_session", argument), Session):
        yield from session.info.get(_OPEN, ())


def _noting_rows(get: Callable[..., Any]) -> Callable[..., Any]:
    """A row that is there already is used as it is, however old: no statement reads it."""

    @functools.wraps(get)
    def wrapper(identity_map: Any, key: Any, default: Any = None) -> Any:
        row = get(identity_map, key, default)
        if running and (load := current_load()):
            mark, load.rows = (id(identity_map), key), load.rows or set()
            if row is default:
                load.rows.add(mark)
            elif mark not in load.rows:
                note_input(row)
                load.rows.add(mark)
        return row

    return wrapper


@functools.cache
def install() -> None:
    event.listen(Session, "after_transaction_create", _begin)
    event.listen(Session, "after_begin", _connect)
    event.listen(Session, "after_transaction_end", _end)
    transactions.finders.append(_join)
    internals.wrap_identity_lookups(_noting_rows)
