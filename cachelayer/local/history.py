"""The invalidations that this process has applied lately, in their order."""

import struct
from array import array
from collections import deque
from collections.abc import Collection, Iterator, Mapping

from cachelayer.backend import reaches

RECENT = 2048
"""So many names are always remembered."""
MAX_NAMES = 1_000_000
_FEW_NAMES = 32
_HASH = struct.Struct("q")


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
        for index, name in self._occurrences(names, start):
            at = self._positions[index]
            if not (reaches(position, at) or reaches(own.get(name, position), at)):
                return True
        return False

    def _occurrences(self, names: Collection[bytes], start: int) -> Iterator[tuple[int, bytes]]:
        hashes = self._hashes[start:]
        if len(names) > _FEW_NAMES:
            wanted = {hash(name): name for name in names}
            yield from ((index, wanted[each]) for index, each in enumerate(hashes, start) if each in wanted)
            return
        packed = hashes.tobytes()  # Searching bytes is many times quicker than comparing numbers.
        for name in names:
            pattern, offset = _HASH.pack(hash(name)), -1
            while (offset := packed.find(pattern, offset + 1)) >= 0:
                yield start + offset // _HASH.size, name


class Timeline:
    """When the names came, roughly: for each short period, its end and the mark of its first name."""

    def __init__(self) -> None:
        self._periods: deque[tuple[float, int]] = deque()

    def add(self, now: float, period: float, mark: int) -> None:
        if not self._periods or self._periods[-1][0] < now:
            self._periods.append((now + period, mark))

    def forget_before(self, time: float, latest_mark: int) -> int:
        """Return a mark from that time or earlier."""
        while self._periods and self._periods[0][0] < time:
            self._periods.popleft()
        return self._periods[0][1] if self._periods else latest_mark
