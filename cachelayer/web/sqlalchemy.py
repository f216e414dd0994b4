"""`on_commit` for SQLAlchemy."""

from cachelayer.db.sqlalchemy import on_commit

__all__ = ["on_commit"]
