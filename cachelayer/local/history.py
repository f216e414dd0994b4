"""The invalidations that this process has applied lately, in their order."""

from array import array
from collections.abc import Collection, Mapping

from cachelayer.backend import reaches

RECENT = 2048
"""So many names are always remembered."""
MAX_NAMES = 1_000_000


class History:
    """A name is kept as its hash, in 16 bytes with its position. A collision can only cost a load."""

    def __init__(self) -> None:
        self._hashes, self._positions = array("q"), array("Q")
        self._first = 0
        """The mark of the oldest name."""

    def add(self, name: bytes, position: int) -> None:
        self._hashes.append(hash(name))
        self._positions.append(position)

    def forget_before(self, mark: int) -> None:
        count = max(mark - self._first, len(self._hashes) - MAX_NAMES, 0)
        del self._hashes[:count], self._positions[:count]
        self._first += count

    def has_any(self, names: Collection[bytes], mark: int, position: int, own: Mapping[bytes, int]) -> bool:
        """Whether a name was, or may have been, invalidated after both the mark and the position.

        `own` gives a later position for some names.
        """
        if not 0 <= (start := mark - self._first) <= len(self._hashes):
            return True
        wanted, hashes = {hash(name): name for name in names}, self._hashes[start:]
        if wanted.keys().isdisjoint(hashes):
            return False
        return any(
            each in wanted and not (reaches(position, at) or reaches(own.get(wanted[each], position), at))
            for each, at in zip(hashes, self._positions[start:], strict=True)
        )
