"""What a dialect provides, and the SQL that all of them share.

The outbox, version 1, has a row for each change:

    id          Random. A sequence would make writers wait on MySQL, and change `lastval()` on PostgreSQL.
    cache       Empty as a trigger wrote it. Whoever takes such a row leaves a copy for every other cache.
    table_name  Empty if any table, or the schema, may have changed.
    old_keys    "column=value ...". A value is as `key_value` spells it, or "x" and its bytes in hex.
    new_keys    Both are NULL if any row of the table may have changed.
    written_at  Unix time.

The table of caches has each cache that drains the outbox, and until when the others keep rows for it.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from hashlib import sha256

from cachelayer.db.link import Link
from cachelayer.db.sql.schema import Kind, Schema, Table

OURS = "cachelayer1_"
"""Starts the names of our tables and triggers."""


class Dialect(ABC):
    name: str
    """As sqlglot calls it."""
    outbox, caches = f"{OURS}outbox", f"{OURS}caches"
    now: str
    new_id: str
    fires_for_cascades = True
    can_read_uncommitted = False
    has_one_writer = False
    """A write of ours fails an app's transaction that has read, and goes on to write."""
    isolation_level = "NULL"
    """SQL for it, where a serializable transaction of ours can make the app's fail."""
    by_primary_key = ""
    """A hint that keeps a statement off the rows of the outbox that aren't committed yet."""
    insert_if_new = "INSERT INTO {} ON CONFLICT DO NOTHING"

    @abstractmethod
    def read_schema(self, link: Link) -> Schema: ...

    @abstractmethod
    def keeps_snapshot(self, link: Link) -> bool:
        """Whether the open transaction goes on seeing the database as it was at its first statement."""

    def reads_uncommitted(self, link: Link) -> bool:
        """Whether the connection sees what others haven't committed yet."""
        return False

    @abstractmethod
    def triggers(self, table: Table) -> dict[str, list[str]]:
        """The statements that create each of a table's triggers. The name changes if they do."""

    def has_triggers(self, table: Table) -> bool:
        return table.takes_triggers and table.triggers == self.triggers(table).keys()

    def drop_trigger(self, table: Table, name: str) -> str:
        return f"DROP TRIGGER IF EXISTS {name}"

    @abstractmethod
    def create_outbox(self) -> list[str]: ...

    def drop_outbox(self) -> list[str]:
        return [f"DROP TABLE IF EXISTS {table}" for table in (self.outbox, self.caches)]

    def share_outbox(self) -> list[str]:
        """Let the roles that use the tables drain it."""
        return []

    def delete_from_outbox(self, cache: str, ids: str) -> str:
        return f"DELETE FROM {self.outbox} WHERE cache = '{cache}' AND id IN ({ids})"

    def report(self, table: str, old_keys: str = "NULL", new_keys: str = "NULL", source: str = "") -> str:
        """The statement that adds a change to the outbox. Its arguments are SQL."""
        values = f"{self.new_id}, '', {table}, {old_keys}, {new_keys}, {self.now}"
        return f"INSERT INTO {self.outbox} " + (
            f"SELECT {values} {source}" if source else f"VALUES ({values})"
        )

    @contextmanager
    def without_waiting(self, link: Link) -> Iterator[None]:
        """The block's statements fail rather than wait for another writer's transaction."""
        yield

    def prepare_for(self, definition: str, link: Link) -> None:
        """Remove the triggers that would make a change of the schema fail."""
        return None


def outbox_columns(short_text: str, text: str) -> tuple[str, str]:
    """The definitions of the outbox and of the table of caches."""
    outbox = (
        f"(id {short_text} NOT NULL, cache {short_text} NOT NULL, table_name {text} NOT NULL,"
        f" old_keys {text}, new_keys {text}, written_at bigint NOT NULL, PRIMARY KEY (id, cache))"
    )
    return outbox, f"(cache {short_text} NOT NULL PRIMARY KEY, expires_at bigint NOT NULL)"


def trigger_prefix(*meaning: object) -> str:
    return OURS + sha256(repr(meaning).encode()).hexdigest()[:16]


def key_columns(found: Iterable[tuple[str, Kind | None, bool]]) -> tuple[tuple[str, Kind], ...]:
    """Each is given with whether it is unique by itself. Only a plain name fits in a name of the cache."""
    ranked = sorted(found, key=lambda each: (not each[2], each[0]))
    return tuple(
        {name: kind for name, kind, _ in ranked if kind and re.fullmatch(r"\w+", name, re.A)}.items()
    )


def quoted(name: str, mark: str = '"') -> str:
    return mark + name.replace(mark, 2 * mark) + mark
