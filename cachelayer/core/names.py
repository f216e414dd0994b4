"""The names under which keys, tags and functions are stored and invalidated."""

from collections.abc import Hashable, Iterable

from cachelayer.core.keys import digest
from cachelayer.errors import ConfigError

MAX_TAGS = 2000
_MAX_READABLE = 120


def _name(kind: bytes, text: Hashable) -> bytes:
    """Ordinary text stays readable on the server; anything else goes by its digest."""
    if type(text) is str and len(text) <= _MAX_READABLE and text.isascii() and text.isprintable():  # noqa: SIM102
        if " " not in text:
            return b"%b:%b" % (kind, text.encode())
    return b"%b#%b" % (kind, digest(text))


def key_name(frozen_key: Hashable) -> bytes:
    return _name(b"k", frozen_key)


def function_name(name: str) -> bytes:
    return _name(b"f", name)


def call_name(function: bytes, frozen_arguments: Hashable) -> bytes:
    return b"c%b:%b" % (function[1:], digest(frozen_arguments))


def check_tags(tags: Iterable[str]) -> list[str]:
    """Return the tags as plain strings, each once."""
    if isinstance(tags, str | bytes) or not isinstance(tags, Iterable):
        raise ConfigError(
            f"tags must be a list of strings, such as tags=['user:7'], not {type(tags).__name__}"
        )
    checked: dict[str, None] = {}
    for tag in tags:
        if not isinstance(tag, str):
            raise ConfigError(f"each tag must be a string, not {type(tag).__name__}")
        checked[str.__str__(tag)] = None
    return list(checked)


def tag_names(tags: Iterable[str]) -> list[bytes]:
    return [_name(b"t", tag) for tag in check_tags(tags)]


def entry_tag_names(tags: Iterable[str]) -> list[bytes]:
    """`tag_names`, within the limit for one entry."""
    names = tag_names(tags)
    if len(names) > MAX_TAGS:
        raise ConfigError(f"an entry can have {MAX_TAGS} tags, not {len(names)}")
    return names
