"""A page's URL in one spelling, however a request or a caller has spelt it."""

import re
import stringprep
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple
from urllib.parse import quote, unquote, unquote_to_bytes

from cachelayer.errors import ConfigError
from cachelayer.serialization.redaction import shown_url

TRACKING_PARAMETERS = """
    utm_* gclid gclsrc gbraid wbraid gad_source gad_campaignid dclid srsltid _ga _gl fbclid msclkid twclid
    ttclid igshid li_fat_id yclid mc_cid mc_eid mkt_tok _hsenc _hsmi mtm_* pk_campaign pk_kwd
"""
"""They say where a visitor came from, and not which page is wanted. Each may end in `*`."""

Segments = tuple[str, ...]
Parameters = dict[bytes, list[bytes]]

_LONGEST_HOST = 300
_is_tracking = re.compile("|".join(TRACKING_PARAMETERS.replace("*", ".*").split()).encode(), re.S).fullmatch
_URL = re.compile(r"(?:(?:https?:)?//(?P<host>[^/?]*))?(?P<path>[^?]*)\??(?P<query>.*)", re.I)
_AUTHORITY = re.compile(r"(?:.*@)?(?P<host>\[[\w:.%]+\]|[^\s:@\[\]*,\\]+)(?::\d{0,5})?")
_is_internal = re.compile(r"[^.]*|[\d.]+|\[.*|.*\.(?:internal|local|localdomain|svc|consul)").fullmatch
_NEEDS_ESCAPE = re.compile("[%?#* \0-\x1f\x7f\ud800-\udfff]")
_UNDECODED_BYTE = re.compile("[\udc80-\udcff]")


class Target(NamedTuple):
    """The pages that a caller's URL stands for."""

    host: str | None
    """None for every host."""
    path: Segments
    start: str | None
    """For a prefix, how the segment after `path` starts. None for one path."""
    parameters: Parameters


def read_targets(url: object) -> list[Target]:
    """Most URLs have one reading. Where servers and browsers disagree, there is one for each."""
    if not isinstance(url, str):
        raise ConfigError(
            f"each URL must be a string, as in invalidate_pages('/a', '/news/*'), not {type(url).__name__}"
        )
    text = url.strip().partition("#")[0]
    if re.search("[\0-\x1f\x7f\ud800-\udfff]", text):
        raise _unreadable(url, "it has a control character")
    if text.endswith("*") and re.fullmatch(r"((https?:)?//[^/?*]+)?\*", text, re.I):
        return [Target(None, (), "", {})]  # It ends inside the host, so any host may match.
    parts = _URL.fullmatch(text)
    if not parts or (parts["host"] is None and not text.startswith("/")):
        raise _unreadable(url, "give a path such as '/news/7', or a URL that starts with https://")
    authority, path, query = parts.groups()
    if authority is not None and not _AUTHORITY.fullmatch(authority):
        raise _unreadable(url, "its host or its port isn't valid")
    if "*" in (path if query else path.removesuffix("*")):
        raise _unreadable(url, "* can only be at the end. For a * that is part of the path, write %2A")
    places = [(public_host(authority or ""), path)]
    if text.startswith("//"):  # It may be a path with a doubled slash, too.
        places.append((None, text.partition("?")[0]))
    kept = {} if query.endswith("*") else parameters(query.encode())
    return [Target(host, *reading, kept) for host, each in places for reading in _readings(each)]


def _unreadable(url: str, why: str) -> ConfigError:
    return ConfigError(f"can't read the URL {shown_url(url)!r}: {why}")


def _readings(path: str) -> Iterable[tuple[Segments, str | None]]:
    is_prefix, path = path.endswith("*"), path.removesuffix("*")
    found: dict[tuple[Segments, str | None], None] = {}
    # A browser resolves dot segments before the server decodes an escaped slash. Other clients don't.
    folder, slash, last = path.rpartition("/")
    for spelling in (path, "/".join(_resolved(folder)) + slash + last):
        exact = unquote(spelling, errors="surrogateescape")
        # Django escapes the bytes that aren't UTF-8 again. The others replace them.
        as_in_django = _UNDECODED_BYTE.sub(lambda byte: f"%{ord(byte[0]) & 0xFF:02X}", exact)
        for decoded in (unquote(spelling), as_in_django):
            before, _, start = decoded.rpartition("/")
            found[(segments(before), start) if is_prefix else (segments(decoded), None)] = None
    return found


def segments(path: str) -> Segments:
    """Of a decoded path. Doubled and trailing slashes don't count, since frameworks redirect them."""
    return tuple(filter(None, _resolved(path) if "/." in path else path.split("/")))


def escaped(path: str) -> str:
    """Keep a decoded path readable, but such that it can be given back as a URL."""
    return _NEEDS_ESCAPE.sub(lambda found: quote(found[0], errors="replace"), path)


def _resolved(path: str) -> list[str]:
    kept: list[str] = []
    for segment in path.split("/"):
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    return kept


def parameters(query: bytes) -> Parameters:
    """The decoded values by name, both sorted, without the tracking parameters."""
    pairs = (each.partition(b"=") for each in query.replace(b"+", b" ").split(b"&") if each)
    found: Parameters = {}
    for name, value in sorted((unquote_to_bytes(name), unquote_to_bytes(value)) for name, _, value in pairs):
        if not _is_tracking(name):
            found.setdefault(name, []).append(value)
    return found


def public_host(authority: str) -> str | None:
    """The host without its port. None for one that a proxy may have put in place of the visitor's."""
    return _public_host(authority.strip()) if len(authority) <= _LONGEST_HOST else None


@lru_cache(1000)
def _public_host(authority: str) -> str | None:
    if not (parts := _AUTHORITY.fullmatch(authority)):
        return None
    labels = _folded(unquote(parts["host"])).replace("\u3002", ".").rstrip(".").split(".")
    host = _folded(".".join(map(_from_punycode, labels)))
    return None if _is_internal(host) else host


def _from_punycode(label: str) -> str:
    with suppress(UnicodeError):
        if label.startswith("xn--"):
            return label[4:].encode("ascii").decode("punycode")
    return label


def _folded(host: str) -> str:
    """The two versions of IDNA encode a few letters differently. Folded, both give the same text."""
    visible = "".join(letter for letter in host if not stringprep.in_table_b1(letter))
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", visible).casefold())
