"""A lock on a file. The system ends it with its process, and no sooner."""

import sqlite3
from typing import IO

FileLock = IO[bytes] | sqlite3.Connection
"""Closing it ends the lock."""


def try_lock(path: str) -> FileLock | None:
    """None if another holds it. Raises `OSError` or `sqlite3.Error` if nobody could take it."""
    try:
        import fcntl
    except ImportError:
        return _try_sqlite_lock(path)
    file = open(path, "ab")  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        file.close()
        if isinstance(error, BlockingIOError):
            return None
        raise
    return file


def _try_sqlite_lock(path: str) -> FileLock | None:
    """SQLite can lock a file on every system, such as Windows. The file stays an empty database."""
    db = sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
    try:
        db.execute("PRAGMA journal_mode = OFF")
        db.execute("BEGIN IMMEDIATE")
    except sqlite3.Error as error:
        db.close()
        if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:
            return None
        raise
    return db
