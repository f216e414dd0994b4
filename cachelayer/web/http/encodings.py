"""Compressing a shared page once, instead of for every request."""

import gzip
import re
from functools import lru_cache

from cachelayer.web.http.adapter import Headers, ResponseParts
from cachelayer.web.http.key_rules import Pairs
from cachelayer.web.http.responses import directives, values, varies_on

_SMALLEST = 500
_CODING = re.compile(r"([\w*-]+)\s*(?:;\s*q\s*=\s*([\d.]*))?")


def gzipped(parts: ResponseParts) -> bytes | None:
    """None if the body isn't worth compressing, or must be sent as it is."""
    headers, body = parts.headers, parts.body or b""
    if len(body) < _SMALLEST or not parts.is_final:
        return None
    if values(headers, "content-encoding") or "no-transform" in directives(headers):
        return None
    compressed = gzip.compress(body, 6, mtime=0)
    return compressed if len(compressed) < 0.9 * len(body) else None


@lru_cache(200)
def accepts_gzip(accept_encoding: str | None) -> bool:
    weights = dict(_CODING.findall((accept_encoding or "").lower()))
    weight = weights.get("gzip", weights.get("*", "0"))
    return not weight or bool(weight.strip("0."))


def varying(headers: Headers) -> Pairs:
    """The headers of a page that has two encodings."""
    if "accept-encoding" in varies_on(headers):
        return tuple(headers)
    others = [header for header in headers if header[0].lower() != "vary"]
    return (*others, ("Vary", ", ".join([*values(headers, "vary"), "Accept-Encoding"])))


@lru_cache(1000)
def for_gzip(headers: Pairs, length: int) -> Pairs:
    """Each encoding needs an entity tag of its own (RFC 9110, section 8.8.3)."""
    kept = [
        (name, re.sub('"?$', r"-gzip\g<0>", value, count=1) if name.lower() == "etag" else value)
        for name, value in headers
        if name.lower() != "content-length"
    ]
    return (*kept, ("Content-Encoding", "gzip"), ("Content-Length", str(length)))
