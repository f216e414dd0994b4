"""What differs between databases: how to read the schema, and the SQL of the triggers and the outbox."""

from cachelayer.db.dialects.base import Dialect
from cachelayer.db.dialects.mysql import MySQL
from cachelayer.db.dialects.postgresql import PostgreSQL
from cachelayer.db.dialects.sqlite import SQLite
from cachelayer.errors import ConfigError

__all__ = ["DIALECTS", "Dialect", "dialect_of"]

DIALECTS: dict[str, Dialect] = {
    "postgresql": PostgreSQL(),
    "mysql": MySQL(),
    "mariadb": MySQL(),
    "sqlite": SQLite(),
}


def dialect_of(vendor: str) -> Dialect:
    if vendor not in DIALECTS:
        raise ConfigError(f"track supports PostgreSQL, MySQL, MariaDB and SQLite, but not {vendor!r}")
    return DIALECTS[vendor]
