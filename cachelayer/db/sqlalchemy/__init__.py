"""Make the cache follow a database that is used through SQLAlchemy or SQLModel."""

from cachelayer.db.sqlalchemy.commit_hooks import on_commit
from cachelayer.db.sqlalchemy.migrations import include_name
from cachelayer.db.sqlalchemy.tracker import track
from cachelayer.db.tracker import Tracker

__all__ = ["Tracker", "include_name", "on_commit", "track"]
