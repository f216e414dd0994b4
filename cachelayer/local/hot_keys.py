"""The most read keys. Local entries count their own hits, so only shared hits need sampling."""

from collections import Counter
from collections.abc import Iterable
from heapq import nlargest

from cachelayer.local.entries import Entry

SAMPLE_EVERY = 31  # A prime, so that it doesn't keep in step with a page's pattern of reads.
_TRACKED, _LISTED = 256, 10


class HotKeys:
    def __init__(self) -> None:
        self._reads: dict[bytes, int] = {}

    def sample(self, key: bytes) -> None:
        reads = self._reads
        reads[key] = reads.get(key, 0) + SAMPLE_EVERY
        if len(reads) > _TRACKED:  # Halving all drops the one-time keys, and lets the past fade.
            self._reads = {key: count // 2 for key, count in reads.copy().items() if count > SAMPLE_EVERY}

    def hottest(self, entries: Iterable[Entry]) -> tuple[tuple[str, int], ...]:
        reads = Counter(self._reads.copy())
        for entry in nlargest(_TRACKED, entries, key=lambda entry: entry.hits):
            reads[entry.names[0]] += entry.hits
        return tuple((key.decode(), count) for key, count in reads.most_common(_LISTED) if count)
