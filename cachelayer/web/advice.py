"""Telling the developer, once, what is keeping a view from getting hits."""

import re
import threading
from collections import Counter
from collections.abc import Hashable, Mapping

from cachetools import LRUCache

from cachelayer.core.link import log
from cachelayer.web.rules import Pairs, header_name

_URLS = 200
_NAMES = 50
_SPLITS_TO_SPEAK = 2
_EXPECTED = ("status-", "no-store", "private", "no-cache", "when", "method", "body")
_IS_PERSONAL = re.compile("user|auth|session|nonce|csrf|messages|^self$|^query$").search


class Advice:
    def __init__(self, view_name: str) -> None:
        self._view = view_name
        self._lock = threading.Lock()
        self._latest: LRUCache[int, dict[str, int]] = LRUCache(_URLS)
        self._splits: Counter[str] = Counter()

    def note_render(self, url: Hashable, headers: Pairs, others: Mapping[str, Hashable]) -> None:
        """Compare with the last render of the same URL. Only names are ever logged."""
        parts = dict(others)
        for native, value in headers:
            if (name := header_name(native)) == "cookie":
                parts |= {"cookie:" + cookie.partition("=")[0]: cookie for cookie in value.split("; ")}
            elif name not in (None, "authorization", "host"):
                parts[f"header:{name}"] = value
        now = {name[:80]: hash(value) for name, value in list(parts.items())[:_NAMES]}
        if not self._lock.acquire(blocking=False):  # Advice isn't worth a wait.
            return
        try:
            before, self._latest[hash(url)] = self._latest.get(hash(url), now), now
            for name in {name for name, _ in now.items() ^ before.items()}:
                if name in self._splits or len(self._splits) < _NAMES:
                    self._splits[name] += 1
                    if self._splits[name] == _SPLITS_TO_SPEAK:
                        self._speak_of(name)
        finally:
            self._lock.release()

    def _speak_of(self, name: str) -> None:
        if not name.startswith(("header:", "cookie:")):  # These aren't hidden when they are ignored.
            if not _IS_PERSONAL(name):
                message = "%s renders a URL again for each %r. Only if no page can show it, add ignore=[%r]"
                log.warning(message, self._view, name, name)
            return
        log.warning(
            "%s renders a URL again for each %r. If the page doesn't depend on it, add ignore=[%r]",
            *(self._view, name, name),
        )

    def note_first(self, reason: str) -> None:
        if not reason.startswith(_EXPECTED):
            log.warning("%s gave a response that can't be stored or shared: %s", self._view, reason)
