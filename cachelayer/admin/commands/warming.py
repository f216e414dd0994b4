"""The command `warm`."""

import re
from argparse import Namespace
from os.path import isfile
from pathlib import Path
from typing import get_args

from cachelayer.admin.commands.invocation import Invocation
from cachelayer.admin.console import Console
from cachelayer.admin.warm.client import Client, Failure, Url, read_url
from cachelayer.admin.warm.sitemaps import Sitemaps
from cachelayer.admin.warm.visits import DEFAULT_LANGUAGE, Outcome, Summary, outcome_of, visit_all
from cachelayer.errors import CacheError, ConfigError
from cachelayer.serialization.redaction import shown_url
from cachelayer.units import to_seconds

_MAX_CONCURRENCY, _LONGEST_TIMEOUT = 64, 3600
_EXIT_NOT_ALL_CACHED = 3
_is_sitemaps_path = re.compile(r".*/[^/?]*sitemap[^/?]*\.xml(\.gz)?(\?.*)?", re.IGNORECASE).fullmatch


def warm(invocation: Invocation) -> int:
    arguments, console = invocation.arguments, invocation.console
    pages, sources = _pages_and_sitemaps(arguments)
    languages, timeout = _languages(arguments), to_seconds(arguments.timeout, "--timeout")
    if not 1 <= arguments.concurrency <= _MAX_CONCURRENCY:
        raise ConfigError(f"--concurrency must be from 1 to {_MAX_CONCURRENCY}")
    named = [*pages, *(each for each in sources if isinstance(each, Url)), *map(_host, arguments.host)]
    client, summary = Client((url.site for url in named), min(timeout, _LONGEST_TIMEOUT)), Summary()

    sitemaps = Sitemaps(client)
    with console.progress("reading sitemaps"):
        for source in sources:
            sitemaps.add(source, trusts_first_host=isinstance(source, Path) and not arguments.host)
    for where, failure in sitemaps.problems:
        summary.add(where, *outcome_of(failure), is_visit=False)
    urls = dict.fromkeys(pages) | sitemaps.pages
    if not (urls or sitemaps.problems):
        raise CacheError("the sitemap lists no pages")

    total = len(urls) * len(languages)
    try:
        if total:
            with console.progress_bar(total, lambda: summary.visits):
                visits = ((url, language) for url in urls for language in languages)
                visit_all(client, visits, min(arguments.concurrency, total), summary)
    finally:  # After Ctrl-C too.
        _show(console, summary, total)
    if summary.counts["failed"] or summary.visits < total or not total:
        return 1
    return _EXIT_NOT_ALL_CACHED if summary.problems else 0


def _pages_and_sitemaps(arguments: Namespace) -> tuple[list[Url], list[Url | Path]]:
    if not (arguments.urls or arguments.sitemap):
        raise ConfigError(
            "give the URLs of pages or of a sitemap, as in: cachelayer warm https://example.org/"
        )
    pages, sitemaps = [], list(map(_source, arguments.sitemap))
    for source in map(_source, arguments.urls):
        if isinstance(source, Path) or _is_sitemaps_path(source.target):
            sitemaps.append(source)
        else:
            pages.append(source)
    return pages, sitemaps


def _source(text: str) -> Url | Path:
    if isfile(text):
        return Path(text)
    try:
        return read_url(text)
    except Failure as failure:
        no_file = "" if "://" in text else ", and there is no such file"
        raise ConfigError(f"can't use {shown_url(text)!r}: {failure}{no_file}") from None


def _host(text: str) -> Url:
    try:
        return read_url(text if "://" in text else f"http://{text.removesuffix(':443')}")
    except Failure:
        raise ConfigError("--host must be a host, with or without a port, such as www.example.org") from None


def _languages(arguments: Namespace) -> list[str]:
    languages = list(dict.fromkeys(each.strip() for each in arguments.language or [DEFAULT_LANGUAGE]))
    if not all(re.fullmatch(r"[A-Za-z0-9*,;=. -]+", each) for each in languages):
        raise ConfigError("--language must be a value of Accept-Language, such as 'de-DE,de;q=0.9'")
    return languages


def _show(console: Console, summary: Summary, total: int) -> None:
    counts = {outcome: summary.counts[outcome] for outcome in get_args(Outcome)}
    counts["not_requested"] = total - summary.visits
    figures = [f"{n:,} {name.replace('_', ' ')}" for name, n in counts.items() if n or name == "warmed"]
    lines, problems = [], []
    for (outcome, reason), count in summary.problems.copy().most_common():
        urls = summary.examples.get((outcome, reason), [])
        problems.append({"outcome": outcome, "reason": reason, "count": count, "urls": urls})
        lines += [f"{count:,} {outcome.replace('_', ' ')}: {reason}", *(f"  {url}" for url in urls)]
    console.show(counts | {"problems": problems}, [*lines, ", ".join(figures) + "."])
