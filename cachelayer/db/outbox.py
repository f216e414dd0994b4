"""Taking the triggers' rows from the outbox. dialects/base.py has its format.

A row is read without a lock, delivered to the cache, and only then deleted. So whoever finds that a row is
gone knows that it was delivered, and a crash at any step only has it delivered twice.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from cachelayer.db.changes import whole_tables
from cachelayer.db.dialects import Dialect
from cachelayer.db.link import Link, ReadCommittedLink
from cachelayer.db.sql.catalog import Catalog, Reach
from cachelayer.serialization.table_names import ANY_READ, ANY_WRITE, SCHEMA, key_prefix, key_value

SUBSCRIPTION_SECONDS = 3600
MAX_KEYS_OF_A_TABLE = 2000
"""For more at once, the whole table is invalidated."""

_is_plain = re.compile(r"[0-9A-Za-z-]{1,40}").fullmatch
_KEY = re.compile(r"(\w+)=(?:x([0-9A-F]*)|([-#0-9a-f]{1,20}))", re.A)


class Change(NamedTuple):
    id: str
    cache: str
    table: str
    old_keys: str | None
    new_keys: str | None


class Batch(NamedTuple):
    changes: list[Change]
    caches: set[str]
    overflow: set[str] | None
    """If there were too many rows to read, all the tables that have any."""

    def tables(self) -> set[str]:
        return self.overflow or {change.table.lower() for change in self.changes}


class Backlog(NamedTuple):
    rows: int
    seconds: int
    is_ours: bool


class Outbox:
    def __init__(self, dialect: Dialect, cache: str) -> None:
        self._dialect, self.cache = dialect, cache
        self._waiting = f"FROM {dialect.outbox} WHERE cache IN ('', '{cache}')"
        self._has_met_serializable = False

    @contextmanager
    def visit(self, link: Link) -> Iterator[Link]:
        """Gives the link to use, and rolls back what the block hasn't committed.

        Every writer adds to the outbox. So a serializable read of it would conflict with them all.
        """
        link = ReadCommittedLink(link) if self._has_met_serializable else link
        try:
            yield link
        except BaseException:
            with suppress(Exception):
                link.rollback()
            raise
        link.rollback()

    def read(self, link: Link, limit: int) -> Batch:
        """The caches are read along with the rows, so one that subscribed before a row's commit is there."""
        rows = link.query(
            f"SELECT * FROM (SELECT id, cache, table_name, old_keys, new_keys {self._waiting}"
            f" LIMIT {limit}) r UNION ALL"
            f" SELECT NULL, cache, {self._dialect.isolation_level}, NULL, NULL FROM {self._dialect.caches}"
        )
        if any(row[0] is None and row[2] == "serializable" for row in rows):
            self._has_met_serializable = True
        changes = [Change(*row) for row in rows if row[0] is not None]
        caches = {row[1] for row in rows if row[0] is None and _is_plain(row[1])}
        if len(changes) < limit:
            return Batch(changes, caches, None)
        tables = link.query(f"SELECT DISTINCT table_name {self._waiting}")
        return Batch(
            changes, caches, {name.lower() for (name,) in tables} | {c.table.lower() for c in changes}
        )

    def remove(self, link: Link, batch: Batch) -> None:
        dialect = self._dialect
        for cache in ("", self.cache):
            ids = ", ".join(
                f"'{each.id}'" for each in batch.changes if each.cache == cache and _is_plain(each.id)
            )
            if not ids:
                continue
            for other in sorted(batch.caches - {self.cache}) if cache == "" else ():
                copies = (
                    f"{dialect.outbox} SELECT id, '{other}', table_name, old_keys, new_keys, written_at"
                    f" FROM {dialect.outbox} {dialect.by_primary_key} WHERE cache = '' AND id IN ({ids})"
                )
                link.query(dialect.insert_if_new.format(copies))
            link.query(dialect.delete_from_outbox(cache, ids))

    def subscribe(self, link: Link) -> None:
        dialect, end = self._dialect, f"{self._dialect.now} + {SUBSCRIPTION_SECONDS}"
        link.query(dialect.insert_if_new.format(f"{dialect.caches} VALUES ('{self.cache}', {end})"))

    def renew(self, link: Link) -> None:
        """Keep this cache's subscription, and end those of the caches that have gone."""
        dialect, end = self._dialect, f"{self._dialect.now} + {SUBSCRIPTION_SECONDS}"
        left = dict[str, int](link.query(f"SELECT cache, expires_at - {dialect.now} FROM {dialect.caches}"))
        if left.get(self.cache, SUBSCRIPTION_SECONDS) < 0.75 * SUBSCRIPTION_SECONDS:
            link.query(f"UPDATE {dialect.caches} SET expires_at = {end} WHERE cache = '{self.cache}'")
        with_rows = {cache for (cache,) in link.query(f"SELECT DISTINCT cache FROM {dialect.outbox}")}
        for cache in (with_rows | left.keys()) - {"", self.cache}:
            if left.get(cache, -1) < 0 and _is_plain(cache):
                Outbox(dialect, cache).unsubscribe(link)

    def unsubscribe(self, link: Link) -> None:
        dialect = self._dialect
        link.query(f"DELETE FROM {dialect.caches} WHERE cache = '{self.cache}'")
        rows = link.query(f"SELECT id FROM {dialect.outbox} WHERE cache = '{self.cache}' LIMIT 50000")
        if ids := ", ".join(f"'{each}'" for (each,) in rows if _is_plain(each)):
            link.query(dialect.delete_from_outbox(self.cache, ids))

    def backlogs(self, link: Link) -> list[Backlog]:
        dialect = self._dialect
        rows = link.query(
            f"SELECT cache, count(*), {dialect.now} - min(written_at) FROM {dialect.outbox} GROUP BY cache"
        )
        return [Backlog(count, int(age), cache in ("", self.cache)) for cache, count, age in rows]


def names_in(batch: Batch, catalog: Catalog) -> set[bytes]:
    tables = batch.tables()
    if not all(map(catalog.has_table, tables)):  # It is new or renamed, or the triggers have changed.
        return {ANY_READ, SCHEMA}
    whole, keys, cascades = set(batch.overflow or ()), defaultdict[str, set[bytes]](set), Reach()
    for change in () if batch.overflow else batch.changes:
        table = change.table.lower()
        if change.old_keys is None and change.new_keys is None:
            whole.add(table)
            continue
        old, new = set(_keys(change.old_keys)), set(_keys(change.new_keys))
        keys[table].update(key_prefix(catalog.name_of(table), column) + value for column, value in old | new)
        if not catalog.reports_cascades and change.old_keys is not None:
            updated = catalog.referenced_columns(table) - {column for column, _ in old & new}
            catalog.follow_cascades(cascades, table, change.new_keys is None, updated)
    for table in () if catalog.reports_cascades else whole:
        catalog.follow_cascades(cascades, table)
    whole |= cascades.writes | {table for table in keys if len(keys[table]) > MAX_KEYS_OF_A_TABLE}
    names = whole_tables(catalog, whole)
    for table in keys.keys() - whole:
        if not catalog.is_ignored(table):
            names |= {ANY_WRITE, catalog.name_of(table), *keys[table]}
    return names


def _keys(text: str | None) -> Iterator[tuple[str, bytes]]:
    for column, in_hex, spelled in _KEY.findall(text or ""):
        yield column, spelled.encode() if spelled else key_value(bytes.fromhex(in_hex))
