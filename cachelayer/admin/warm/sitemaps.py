"""The URLs in sitemaps, in the formats of sitemaps.org: XML, an index, or one URL on each line."""

import gzip
import io
import zlib
from collections.abc import Iterable
from pathlib import Path
from xml.parsers import expat

from cachelayer.admin.warm.client import Client, Failure, Url, chunks, read_url

MAX_BYTES = 50 * 2**20
"""Of one sitemap, uncompressed. It is the protocol's own limit."""
MAX_NESTING, MAX_SITEMAPS, MAX_URLS = 3, 1000, 500_000
_MAX_ELEMENT_DEPTH = 20
_GZIP = b"\x1f\x8b"
_HEADERS = {"Accept": "application/xml,text/xml,text/plain,*/*;q=0.8", "Accept-Encoding": "gzip"}


class Sitemaps:
    """Gathers pages. What can't be read or followed is noted, and the rest goes on."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._seen: set[Url | Path] = set()
        self._is_full = False
        self.pages: dict[Url, None] = {}
        self.problems: list[tuple[str, Failure]] = []

    def add(self, source: Url | Path, trusts_first_host: bool = False, nesting: int = 0) -> None:
        """A file has no host of its own, so the caller may let its first URL name one."""
        if source in self._seen or self._is_full:
            return
        try:
            if nesting > MAX_NESTING:
                raise Failure(f"sitemap indexes are nested more than {MAX_NESTING} deep")
            self._stop_at(MAX_SITEMAPS, len(self._seen), "sitemaps")
            self._seen.add(source)
            is_index, locations = parse(self._read(source))
            for url in self._allowed(locations, trusts_first_host):
                if is_index:
                    self.add(url, nesting=nesting + 1)
                elif url not in self.pages:
                    self._stop_at(MAX_URLS, len(self.pages), "URLs")
                    self.pages[url] = None
        except Failure as failure:
            self._note(str(source), failure)

    def _allowed(self, locations: list[str], trusts_first_host: bool) -> Iterable[Url]:
        for location in locations:
            if self._is_full:
                return
            try:
                url = read_url(location)
                if trusts_first_host:
                    self._client.sites.add(url.site)
                    trusts_first_host = False
                self._client.check(url)
            except Failure as failure:
                self._stop_at(MAX_URLS, len(self.problems), "URLs that can't be followed")
                self._note(location, failure)
            else:
                yield url

    def _note(self, where: str, failure: Failure) -> None:
        self.problems.append((where, type(failure)(*failure.args)))  # Its traceback holds the whole sitemap.

    def _stop_at(self, most: int, count: int, what: str) -> None:
        if count >= most:
            self._is_full = True
            raise Failure(f"there are more than {most:,} {what}, so the rest are left out")

    def _read(self, source: Url | Path) -> bytes:
        if isinstance(source, Path):
            try:
                with source.open("rb") as file:
                    return _within_limit([file.read(MAX_BYTES + 1)])
            except OSError as error:
                raise Failure(f"the sitemap can't be read: {error.strerror}") from None
        with self._client.get(source, _HEADERS) as response:
            if response.status != 200:
                raise Failure(f"the sitemap has status {response.status}")
            return _within_limit(chunks(response))


def _within_limit(parts: Iterable[bytes]) -> bytes:
    content = bytearray()
    for part in parts:
        content += part
        if len(content) > MAX_BYTES:
            raise Failure(f"the sitemap is larger than {MAX_BYTES // 2**20} MiB")
    return bytes(content)


def parse(content: bytes) -> tuple[bool, list[str]]:
    """Return whether it is an index of sitemaps, and its URLs."""
    for _ in range(2):  # A server may compress a .gz file again.
        if content.startswith(_GZIP):
            try:
                content = _within_limit([gzip.GzipFile(fileobj=io.BytesIO(content)).read(MAX_BYTES + 1)])
            except (OSError, EOFError, zlib.error):
                raise Failure("the sitemap isn't valid gzip") from None
    content = content.removeprefix(b"\xef\xbb\xbf").lstrip()
    if content[:4].lower() == b"http":
        return False, [line for line in content.decode(errors="replace").splitlines() if line.strip()]
    return _parse_xml(content)


def _parse_xml(content: bytes) -> tuple[bool, list[str]]:
    opened: list[str] = []
    text: list[str] = []
    locations: list[str] = []
    is_index = False

    def start(name: str, _: object) -> None:
        nonlocal is_index
        opened.append(name.rpartition(":")[2])
        text.clear()
        if opened[0] not in ("urlset", "sitemapindex") or len(opened) > _MAX_ELEMENT_DEPTH:
            raise Failure("it isn't a sitemap")
        is_index = opened[0] == "sitemapindex"

    def end(_: str) -> None:
        if opened[1:] in (["url", "loc"], ["sitemap", "loc"]):  # An image's <loc> is deeper.
            locations.append("".join(text).strip())
        opened.pop()

    def refuse_doctype(*_: object) -> None:
        raise Failure("it isn't a sitemap, since it has a DOCTYPE")  # Whose entities could expand endlessly.

    parser = expat.ParserCreate()
    parser.buffer_text = True
    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = text.append, refuse_doctype
    try:
        parser.Parse(content, True)
    except (expat.ExpatError, ValueError, LookupError) as error:  # The last two are for unknown encodings.
        raise Failure(f"the sitemap isn't valid XML: {error}") from None
    return is_index, locations
