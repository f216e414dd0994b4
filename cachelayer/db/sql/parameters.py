"""A statement's shape: its text with every driver's placeholders spelled alike, and lists of them as one.

So `IN` lists of any length are parsed once.
"""

import re
from typing import NamedTuple

PREFIX = "_cachelayer_"
Place = int | str
"""Where a value is among a statement's parameters."""

# Drivers with these styles substitute everywhere, in quotes too.
_FORMAT = re.compile(r"%(?:%|(?:\((?P<name>[^)]*)\))?(?P<next>[sbt]))")
_NATIVE = re.compile(
    r"""'[^']*'|"[^"]*"|`[^`]*`|--[^\n]*|/\*.*?\*/|::"""
    r"""|[?$](?P<number>\d+)|(?P<next>\?)|(?<![\w\]])[:@](?P<name>[A-Za-z_]\w*)""",
    re.S,
)
_NUMBERED = re.compile(r"(?<![\w$])\$(?P<number>\d+)")
_PATTERNS = {"format": _FORMAT, "pyformat": _FORMAT, "numeric_dollar": _NUMBERED}
_PLACEHOLDERS = re.compile(r"(\bIN\s*\(\s*)(\0(::\w+|)(?:,\s*\0\3)*+)(?=\s*\))|\0", re.I)
_LIKE_ROWS = re.compile(r"(\([^()]*+\))(?:,\s*\1)++")


class Shape(NamedTuple):
    text: str
    """Its placeholders are identifiers: `PREFIX` and an index into `places`."""
    places: list[list[Place]]


def shape_of(sql: str, style: str | None) -> Shape:
    """`style` is the driver's `paramstyle`, or None if the statement was given no parameters."""
    text, found = _marked(sql, style)
    places: list[list[Place]] = []
    taken = 0

    def name(match: re.Match[str]) -> str:
        nonlocal taken
        count = match[0].count("\0")
        places.append(found[taken : taken + count])
        taken += count
        return f"{match[1] or ''} {PREFIX}{len(places) - 1}{match[3] or ''}"

    return Shape(_PLACEHOLDERS.sub(name, text), places)


def shape_of_write(sql: str, style: str | None) -> str:
    """Its values don't matter, so many rows of them become one."""
    return _LIKE_ROWS.sub(
        r"\1", _PLACEHOLDERS.sub(lambda m: f"{m[1] or ''} {PREFIX}", _marked(sql, style)[0])
    )


def _marked(sql: str, style: str | None) -> tuple[str, list[Place]]:
    """With a NUL for each placeholder. No server takes a statement that has one of its own."""
    found: list[Place] = []
    highest = 0

    def mark(match: re.Match[str]) -> str:
        nonlocal highest
        groups = match.groupdict()
        if groups.get("name") is not None:
            found.append(groups["name"])
        elif groups.get("number") or groups.get("next"):
            number = int(groups.get("number") or highest + 1)
            highest = max(highest, number)
            found.append(number - 1)
        else:
            return "%" if match[0] == "%%" else match[0]
        return "\0"

    return (_PATTERNS.get(style, _NATIVE).sub(mark, sql) if style else sql), found
