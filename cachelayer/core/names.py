"""The names under which keys, tags and functions are stored and invalidated."""

import re
from collections.abc import Hashable, Iterable
from functools import partial

from cachelayer.core.keys import digest
from cachelayer.errors import ConfigError

MAX_TAGS = 2000
_is_readable = re.compile(r"[!-~]{0,120}").fullmatch


def _name(kind: bytes, text: Hashable) -> bytes:
    """Ordinary text stays readable on the server; anything else goes by its digest."""
    if type(text) is str and _is_readable(text):
        return kind + b":" + text.encode()
    return kind + b"#" + digest(text)


tag_name = partial(_name, b"t")


def key_name(frozen_key: Hashable) -> bytes:
    return _name(b"k", frozen_key)


def function_name(name: str) -> bytes:
    return _name(b"f", name)


def counter_name(name: str) -> bytes:
    return _name(b"n", name)


def journal_name(name: str) -> bytes:
    return _name(b"j", name)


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


def check_entry_tags(tags: Iterable[str]) -> list[str]:
    """`check_tags`, within the limit for one entry."""
    checked = check_tags(tags)
    if len(checked) > MAX_TAGS:
        raise ConfigError(f"an entry can have {MAX_TAGS} tags, not {len(checked)}")
    return checked


def tag_names(tags: Iterable[str]) -> list[bytes]:
    return list(map(tag_name, check_tags(tags)))
