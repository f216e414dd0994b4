"""What a process can tell operators about pages. Clients choose the URLs, so every table here is bounded."""

import time
from collections import deque
from collections.abc import Collection, Hashable, Mapping
from heapq import nlargest
from operator import itemgetter
from typing import Any, Generic, NamedTuple, TypeVar

from cachelayer.backend import any_call_name
from cachelayer.local.entries import Source
from cachelayer.local.tier import LocalTier
from cachelayer.serialization.names import function_name
from cachelayer.serialization.page_urls import escaped
from cachelayer.serialization.redaction import shown_path, shown_url

K = TypeVar("K", bound=Hashable)

MOST_VARIANTS = 50
_COUNTED, _REPORTED, _RENDERS = 2000, 50, 2000
_LONGEST_URL = 300
_count_of = itemgetter(1)


class TopCounts(Generic[K]):
    """Counts the most frequent of endless keys. It takes no lock, so threads may lose a count."""

    def __init__(self) -> None:
        self.counts: dict[K, int] = {}

    def add(self, key: K) -> None:
        if len(self.counts) >= _COUNTED:
            self.make_room()
        self.counts[key] = self.counts.get(key, 0) + 1

    def make_room(self) -> None:
        """Drop the keys that came once, and as many of the rarest as it takes to free half of the table."""
        kept = [pair for pair in self.counts.copy().items() if pair[1] > 1]
        kept.sort(key=_count_of, reverse=True)
        self.counts = dict(kept[: _COUNTED // 2])

    def top(self) -> list[tuple[K, int]]:
        return nlargest(_REPORTED, self.counts.copy().items(), key=_count_of)


class _Render(NamedTuple):
    names: Collection[bytes]
    view: str
    url: str
    key: bytes
    variant: bytes
    reason: str
    at: float


class PageReports:
    def __init__(self) -> None:
        self.views: set[str] = set()
        self.reset()

    def reset(self) -> None:
        self._requests, self._splits = TopCounts[str](), TopCounts[tuple[str, str]]()
        self._renders: deque[_Render] = deque(maxlen=_RENDERS)

    def count_request(self, path: str) -> None:
        """`TopCounts.add`, written out, since every hit pays for this."""
        counts = self._requests.counts
        if path in counts:
            counts[path] += 1
        elif len(counts) >= _COUNTED:
            self._requests.make_room()
        elif len(path) <= _LONGEST_URL:
            counts[path] = 1

    def count_split(self, view: str, name: str) -> None:
        """A view has rendered a URL again, with another value for this cookie, header or parameter."""
        self._splits.add((view, name))

    def note_render(
        self, names: Collection[bytes], view: str, url: str, key: bytes, variant: bytes, reason: str
    ) -> None:
        """`reason` says why the response isn't stored. It is empty for a page."""
        self._renders.append(_Render(names, view, url[:_LONGEST_URL], key, variant, reason, time.time()))

    def report(self) -> dict[str, Any]:
        return {
            "has_views": bool(self.views),
            "pages": [(shown_path(escaped(path)), count) for path, count in self._requests.top()],
            "splits": [(*split, count) for split, count in self._splits.top()],
        }

    def find(
        self, names: set[bytes], local: LocalTier, sources: Mapping[tuple[str, bytes], Source]
    ) -> list[dict[str, Any]]:
        """The pages that have any of the names, among the latest renders and the local copies."""
        found: dict[object, _Render] = {}
        for render in reversed(self._renders.copy()):
            if not names.isdisjoint(render.names):
                found.setdefault((render.key, render.variant, render.reason), render)
        for (view, variant), source in sources.items():
            if view in self.views and source.table:
                any_call = b"a" + function_name(view)[1:]
                for key in (key for name in names for key in local.names_of(source, name)):
                    if any_call_name(key) == any_call:
                        found.setdefault((key, variant, ""), _Render((), view, "", key, variant, "", 0))
        return [
            {
                "view": view,
                "url": shown_url(url),
                "key": key.decode(),
                "variant": variant.decode(),
                "reason": reason,
                "at": at,
            }
            for _, view, url, key, variant, reason, at in list(found.values())[:MOST_VARIANTS]
        ]
