"""A robots.txt that keeps polite crawlers out of a page's variants."""

import re
from collections.abc import Iterable
from urllib.parse import quote

from cachelayer.errors import ConfigError
from cachelayer.web.http.key_rules import read_names


def robots_txt(
    *, allow_query: Iterable[str] = (), disallow: Iterable[str] = (), sitemap: str | None = None
) -> str:
    """Disallow every URL with a query, except those whose only parameter is one of `allow_query`.

    `disallow` lists paths that are closed whatever their query.
    """
    names = [quote(name, safe="") for name in read_names(allow_query, "allow_query")]
    paths = [quote(path, safe="/*$%?=&") for path in read_names(disallow, "disallow")]
    if not all(path.startswith("/") for path in paths):
        raise ConfigError("each path in disallow must start with /")
    if sitemap is not None and not re.fullmatch(r"https?://\S+", sitemap):
        raise ConfigError("sitemap must be a whole URL, such as 'https://example.org/sitemap.xml'")
    lines = ["User-agent: *", "Disallow: /*?"]
    # The longest rule that matches wins, so each exception needs a longer one to close it again.
    for name in names:
        lines += [f"Allow: /*?{name}=", f"Disallow: /*?{name}=*&"]
    for path in paths:
        stem = (
            path.removesuffix("$")
            if path.endswith("$")
            else path.removesuffix("?")
            if path.endswith("?")
            else f"{path}*"
        )
        lines += [f"Disallow: {path}", *(f"Disallow: {stem}?{name}=*" for name in names)]
    return "\n".join([*lines, *([f"Sitemap: {sitemap}"] if sitemap else []), ""])
