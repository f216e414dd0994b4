"""What a view loads lazily onto the rows that it was handed, such as a user's roles.

A row's fingerprint has only what was loaded before the view ran. Whatever the view then loads becomes a
dependency of the page, such as "lazy:g.user/0.roles", and later requests load and compare it too.
"""

from collections.abc import Iterator

from cachelayer.web.fingerprints import rows
from cachelayer.web.http.tracking import ABSENT

PREFIX = "lazy:"
KEY = "key"
"""The source of the rows that are in the page's key. Any other source is a dependency."""


class LazyLoads:
    def __init__(self) -> None:
        self._rows: dict[str, list[tuple[object, set[str]]]] = {}
        """By source, each row with the names that it had loaded when its fingerprint was taken."""

    def add(self, source: str, row: object) -> None:
        self._rows.setdefault(source, []).append((row, rows.loaded_names(row)))

    def dependencies(self) -> Iterator[str]:
        """What the rows have loaded since their fingerprints were taken."""
        for source, found in self._rows.items():
            for index, (row, before) in enumerate(found):
                yield from (f"{PREFIX}{source}/{index}.{name}" for name in rows.loaded_names(row) - before)

    def load(self, dependency: str) -> object:
        """The fingerprint of the dependency's source must have been taken."""
        index, _, name = dependency.rpartition("/")[2].partition(".")
        found = self._rows.get(source_of(dependency), [])
        return rows.load(found[int(index)][0], name) if int(index) < len(found) else ABSENT


def source_of(dependency: str) -> str:
    return dependency.removeprefix(PREFIX).rpartition("/")[0]
