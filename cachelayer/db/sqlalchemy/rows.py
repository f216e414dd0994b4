"""SQLAlchemy's objects among a load's inputs. `cachelayer.db.inputs` says why they are read again."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import inspect, select, tuple_
from sqlalchemy.orm import Session, aliased

from cachelayer.db.inputs import find_rows, in_chunks
from cachelayer.db.sqlalchemy import internals
from cachelayer.logs import log
from cachelayer.runtime.load_context import Load
from cachelayer.runtime.runtimes import Runtime


class Given(NamedTuple):
    """A row, as the load got it."""

    row: Any
    identity: tuple[Any, ...]
    values: tuple[Any, ...]


Check = Callable[[Any], bool]
"""Gets a connection."""


class Checks:
    """Those of one load, for one session. They are gathered row by row, and run in few queries."""

    def __init__(self, engine: Any, session: Session | None) -> None:
        self._engine, self._session = engine, session
        self._rows: dict[tuple[Any, tuple[str, ...]], list[Given]] = defaultdict(list)
        self._others: list[Check] = []
        self._seen: set[int] = set()

    def add(self, row: Any) -> None:
        if id(row) in self._seen:
            return
        self._seen.add(id(row))
        state = inspect(row)
        mapper, loaded = state.mapper, state.dict
        if state.identity is None or state.modified:  # It isn't in the database, or not like this.
            self._others.append(lambda _: False)
            return
        names = tuple(column.key for column in mapper.column_attrs if column.key in loaded)
        self._rows[mapper, names].append(Given(row, state.identity, tuple(loaded[name] for name in names)))
        for relationship in mapper.relationships:
            is_by_own_key = (
                relationship.direction.name == "MANYTOONE" and loaded.get(relationship.key) is not None
            )
            if relationship.key in loaded and relationship.lazy != "noload" and not is_by_own_key:
                members = {
                    inspect(each).identity for each in _members(relationship, loaded[relationship.key])
                }
                self._others.append(partial(_has_same_members, mapper, state.identity, relationship, members))

    async def __call__(self, runtime: Runtime) -> bool:
        try:
            if self._engine.dialect.is_async:
                return runtime.loop() is not None and await internals.greenlet_spawn(self._run)
            return self._run()
        except Exception:
            log.debug("a row that a cached function used couldn't be read again", exc_info=True)
            return False

    def _run(self) -> bool:
        """Not through the session itself, which would flush, and hand back the very rows in question."""
        session, checks = self._session, self._others.copy()
        for (mapper, names), rows in self._rows.items():
            checks += [partial(_are_unchanged, mapper, names, some) for some in in_chunks(rows)]
        if session is not None and session.in_transaction():
            connecting: Any = nullcontext(session.connection({"bind": self._engine}))
        else:
            connecting = (
                self._engine.connect() if hasattr(self._engine, "connect") else nullcontext(self._engine)
            )
        with connecting as connection:
            return all(check(connection) for check in checks)


def follow_rows(load: Load, value: object, bind_of: Callable[[Any], Any]) -> None:
    """`bind_of` gives the tracked engine or connection that a row is from, or None."""
    for row in find_rows(value, _related):
        state = inspect(row)
        if not state.transient and (bind := bind_of(state)) is not None:
            checks = load.checks.setdefault((bind, state.session), Checks(bind, state.session))
            checks.add(row)  # type: ignore[attr-defined]


def _related(value: Any) -> Iterable[object] | None:
    if not hasattr(type(value), "__mapper__") or (state := inspect(value, raiseerr=False)) is None:
        return None
    return [state.dict[each.key] for each in state.mapper.relationships if each.key in state.dict]


def _members(relationship: Any, value: Any) -> Iterable[Any]:
    if not relationship.uselist:
        return () if value is None else (value,)
    return list(value.values() if isinstance(value, dict) else value)


def _key_of(mapper: Any, entity: Any) -> list[Any]:
    return [getattr(entity, mapper.get_property_by_column(column).key) for column in mapper.primary_key]


def _are_unchanged(mapper: Any, names: tuple[str, ...], rows: list[Given], connection: Any) -> bool:
    key, identities = _key_of(mapper, mapper.class_), [row.identity for row in rows]
    is_wanted = (
        key[0].in_([each for (each,) in identities]) if len(key) == 1 else tuple_(*key).in_(identities)
    )
    columns = [*key, *(getattr(mapper.class_, name) for name in names)]
    query = select(*(column.label(f"c{i}") for i, column in enumerate(columns))).select_from(mapper.class_)
    found = {
        tuple(row[: len(key)]): tuple(row[len(key) :]) for row in connection.execute(query.where(is_wanted))
    }
    return all(found.get(row.identity) == row.values for row in rows)


def _has_same_members(
    mapper: Any, identity: tuple[Any, ...], relationship: Any, members: set[Any], connection: Any
) -> bool:
    parent, target = aliased(mapper.class_, flat=True), relationship.entity
    query = select(*_key_of(relationship.mapper, target.entity)).select_from(parent)
    is_the_row = (column == value for column, value in zip(_key_of(mapper, parent), identity, strict=True))
    found = connection.execute(query.join(getattr(parent, relationship.key)).where(*is_the_row))
    return set(map(tuple, found)) == members
