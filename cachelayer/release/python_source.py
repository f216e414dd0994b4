"""What the release needs to know of a Python file. Patterns find it many times sooner than a parser."""

import re

_IMPORTS = re.compile(rb"\n[ \t]*+(?:from (\w+)[\w.]* import|import ([\w., ]+))")
_STRING = rb"QQQ(?:[^Q\\]++|\\.|Q(?!QQ))*QQQ|Q(?:[^Q\\\n]++|\\.)*Q"
_CODE = re.compile(
    rb"""
    \n[ \t]*+(?:\#[^\n]*+)?(?=\n)   # A line without code.
    | \#[^\n'"]*+(?=\n)             # A comment after code. One with a quote may be the rest of an f-string.
    | ((?: [^'"\#\n]++ | \n(?![ \t]*+[\#\n]) | %b | %b | \#(?![^\n'"]*+\n)[^\n]*+ | ['"] )+)
    """
    % (_STRING.replace(b"Q", b'"'), _STRING.replace(b"Q", b"'")),
    re.DOTALL | re.VERBOSE,
)


def without_comments(source: bytes) -> bytes:
    """Also without blank lines. Strings stay whole."""
    return b"".join([code.rstrip(b" \t") for code in _CODE.findall(b"\n" + source + b"\n")])


def imported_names(source: bytes) -> frozenset[str]:
    """The top-level packages and modules."""
    lists = {b"".join(groups) for groups in _IMPORTS.findall(b"\n" + source)}
    return frozenset(name for each in lists for name in re.findall(r"(?:^|,) *(\w+)", each.decode()))
