"""Whether a connection is at READ UNCOMMITTED, without asking the server before every query."""

import re
from contextlib import suppress

from cachelayer.db.dialects import Dialect
from cachelayer.db.link import Link

_SETS_THE_SESSIONS = re.compile(r"\s*set\s+session\s+transaction\s+isolation\s+level\b")


class DirtyReads:
    """A no holds until the app changes the level. A yes holds only until the transaction ends."""

    def __init__(self, dialect: Dialect) -> None:
        self._dialect = dialect
        self._answer: bool | None = None

    def are_possible(self, link: Link) -> bool:
        if self._answer is None:
            with suppress(Exception):  # The statement that follows will meet the same failure.
                self._answer = self._dialect.reads_uncommitted(link)
        return self._answer is not False

    def after_statement(self, sql: str, in_transaction: bool) -> None:
        if "isolation" not in (text := sql.lower()):
            return
        if "uncommitted" in text:  # The server doesn't show a level that is for the next transaction only.
            self._answer = True
        elif in_transaction:  # It keeps the level that it began with.
            self.doubt()
        else:  # Django says so on each new connection, which saves the question.
            self._answer = False if _SETS_THE_SESSIONS.match(text) else None

    def after_transaction(self) -> None:
        if self._answer:
            self._answer = None

    def doubt(self) -> None:
        """The level may have been lowered."""
        if not self._answer:
            self._answer = None
