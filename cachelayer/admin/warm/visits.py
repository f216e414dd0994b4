"""Requesting pages as a browser does, and reading from each response what the cache did."""

import re
import threading
from collections import Counter
from collections.abc import Iterable
from typing import Literal

from cachelayer.admin.warm.client import Client, Failure, OtherHost, Url, chunks
from cachelayer.serialization.redaction import shown_url

Outcome = Literal["warmed", "already_cached", "not_cached", "skipped", "failed"]

DEFAULT_LANGUAGE = "en-US,en;q=0.9"
_NAVIGATION = {
    "Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
    "Accept-Encoding": "gzip, deflate, br, zstd",
}
_EXAMPLES, _REASONS = 5, 100


class Summary:
    """Counts the outcomes, and keeps a few URLs for each kind of problem."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.counts = Counter[Outcome]()
        self.problems = Counter[tuple[Outcome, str]]()
        self.examples: dict[tuple[Outcome, str], list[str]] = {}
        self.visits = 0

    def add(self, where: str, outcome: Outcome, reason: str, is_visit: bool = True) -> None:
        with self._lock:
            self.visits += is_visit
            self.counts[outcome] += 1
            if reason:
                is_listed = (outcome, reason) in self.problems or len(self.problems) < _REASONS
                problem = outcome, reason if is_listed else "for other reasons"
                self.problems[problem] += 1
                examples = self.examples.setdefault(problem, [])
                if len(examples) < _EXAMPLES and (shown := shown_url(where)) not in examples:
                    examples.append(shown)


def outcome_of(failure: Failure) -> tuple[Outcome, str]:
    return "skipped" if isinstance(failure, OtherHost) else "failed", str(failure)


def visit_all(client: Client, visits: Iterable[tuple[Url, str]], concurrency: int, summary: Summary) -> None:
    """Each visit is a URL and a language."""
    waiting, lock, stopped = iter(visits), threading.Lock(), threading.Event()

    def work() -> None:
        while not stopped.is_set():
            with lock:
                url, language = next(waiting, (None, ""))
            if url is None:
                return
            summary.add(str(url), *_visit(client, url, language))

    # Daemons, so that Ctrl-C doesn't wait for a slow page.
    workers = [threading.Thread(target=work, daemon=True) for _ in range(concurrency)]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    finally:
        stopped.set()


def _visit(client: Client, url: Url, language: str) -> tuple[Outcome, str]:
    try:
        with client.get(url, {**_NAVIGATION, "Accept-Language": language}) as response:
            outcome = judge(response.status, response.getheader("Cache-Status") or "")
            if outcome[0] in ("warmed", "already_cached"):  # Any other may be an endless stream.
                for _ in chunks(response):
                    pass
    except Failure as failure:
        return outcome_of(failure)
    return outcome


def judge(status: int, cache_status: str) -> tuple[Outcome, str]:
    """`Cache-Status` has a member for each cache that the response has passed (RFC 9211)."""
    if status >= 400:
        return "failed", f"status {status}"
    members = [[word.strip() for word in member.split(";")] for member in cache_status.split(",")]
    ours = [word for name, *words in members if name == "cachelayer" for word in words]
    if not ours:
        return "not_cached", "the response has no Cache-Status from cachelayer"
    if "hit" in ours:
        return "already_cached", ""
    if "fwd=miss" not in ours:
        detail = re.search(r"detail=([\w-]{1,40})", ";".join(ours))
        return "not_cached", detail[1] if detail else "bypassed"
    if any("hit" in words for _, *words in members):  # It repeats what cachelayer said some time ago.
        return "not_cached", "a cache in front of the app answered"
    return "warmed", ""
