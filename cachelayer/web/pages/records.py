"""What ties a view's pages to their URLs: the names that purge them, and what operators can look up."""

from cachelayer.core.engine import Engine
from cachelayer.local.entries import Call
from cachelayer.web.http.adapter import ViewAdapter


class PageRecords:
    def __init__(self, engine: Engine, view_name: str) -> None:
        self._engine, self._view = engine, view_name

    def names(self, adapter: ViewAdapter, query: str) -> list[bytes]:
        return []

    def count(self, path: str, query: str) -> None:
        """Called for each request without credentials, hits included."""

    def note_render(self, adapter: ViewAdapter, query: str, call: Call, reason: str) -> None:
        """`reason` says why the response isn't stored. It is empty for a page."""
