"""The names that stand for a database's tables and rows.

d:shop.book         any row of the table: every write to the table invalidates it
d:shop.book:id=7    the rows with that key
d:shop.book:*       all of the table: a read by key has it too, for writes whose rows aren't known
"""

import re
from collections.abc import Iterable, Iterator
from hashlib import sha256
from urllib.parse import quote, unquote

ANY_WRITE = b"d:?"
"""Every write invalidates it. It is for reads that aren't understood."""
ANY_READ = b"d:*"
"""Every read has it. It is for writes that aren't understood."""
SCHEMA = b"d:!"
"""Invalidating it tells every process to read the schema again."""

_LONGEST_TABLE = 70
_is_number = re.compile(rb"-?[0-9]{1,19}").fullmatch


def any_row(database: str, table: str) -> bytes:
    text = quote(f"{database}.{table}", safe="").encode()
    return b"d:" + (text if len(text) <= _LONGEST_TABLE else text[:50] + b"%23" + _digest(text))


def all_rows(table: bytes) -> bytes:
    return table + b":*"


def key_prefix(table: bytes, column: str) -> bytes:
    return b"%b:%b=" % (table, column.encode())


def key_value(text: bytes) -> bytes:
    """Only a number stays readable, since other keys may be secrets. MySQL ignores trailing spaces."""
    text = text.rstrip(b" ")
    return text if _is_number(text) else b"#" + _digest(text)


def table_of(name: bytes) -> bytes | None:
    """`any_row` of the table, for the name of some of its rows."""
    return name.rpartition(b":")[0] if name.startswith(b"d:") and b"=" in name else None


def tables_among(names: Iterable[bytes]) -> Iterator[bytes]:
    """`any_row` for each table that an entry with these names has read, or `ANY_WRITE`."""
    for name in names:
        if name.startswith(b"d:") and name != ANY_READ and b"=" not in name:
            yield name.removesuffix(b":*")


def describe_rows(name: bytes) -> str:
    table, _, rows = name.decode("latin-1")[2:].partition(":")
    special = {"?": "any write", "*": "all tables", "!": "the schema"}
    return special.get(table) or unquote(table) + (f" where {rows}" if rows not in ("", "*") else "")


def dependencies_among(names: Iterable[bytes]) -> list[str]:
    """For people: the tables and rows that an entry was built from."""
    return sorted(describe_rows(name) for name in names if name.startswith(b"d:") and not name.endswith(b"*"))


def _digest(text: bytes) -> bytes:
    return sha256(text).hexdigest()[:16].encode()
