"""What a statement may change."""

from typing import NamedTuple


class Write(NamedTuple):
    tables: frozenset[str] = frozenset()
    target: str | None = None
    """The statement's own table, if a row count of 0 means that nothing at all was changed."""
    unreported: frozenset[str] = frozenset()
    """Those among `tables` that may change without firing a trigger."""
    unknown: frozenset[str] = frozenset()
    """Those among `tables` that aren't in the catalog."""
    has_transactions: bool = True
    """False if the change shows at once, and no rollback undoes it."""
    anything: bool = False
    """It may change any table."""
    elsewhere: bool = False
    """It may change what this database's triggers don't see."""


UNKNOWN_WRITE = Write(anything=True, elsewhere=True)
