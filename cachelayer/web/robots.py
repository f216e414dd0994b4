"""A robots.txt that keeps polite crawlers out of a page's variants."""

import re
from collections.abc import Iterable
from urllib.parse import quote

from cachelayer.errors import ConfigError
from cachelayer.web.http.key_rules import read_names


def robots_txt(
    *, allow_query: Iterable[str] = (), disallow: Iterable[str] = (), sitemap: str | None = None
) -> str:
    """Make a robots.txt that keeps crawlers away from URLs with a query, each of which costs a render.

    Args:
        allow_query: Parameters that crawlers may follow, when one of them is a URL's only parameter.
        disallow: Paths that are closed whatever their query.
        sitemap: The whole URL of the sitemap.

    Returns:
        The text to serve at `/robots.txt`.

    Raises:
        ConfigError: A path doesn't start with `/`, or `sitemap` isn't a whole URL.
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
