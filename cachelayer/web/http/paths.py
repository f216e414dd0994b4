"""The options `paths` and `exclude`: which pages a `CacheMiddleware` caches."""

import re
from collections.abc import Iterable
from urllib.parse import unquote

from cachelayer.errors import ConfigError
from cachelayer.web.http.key_rules import read_names


class Paths:
    def __init__(self, paths: Iterable[str] | None, exclude: Iterable[str] = ()) -> None:
        """`paths` is None for all."""
        self.patterns = ["*"] if paths is None else read_names(paths, "paths")
        if not self.patterns:
            raise ConfigError("paths is empty: list the pages to cache, such as paths=['/', '/agency/*']")
        self._included = _compile(self.patterns, "paths")
        self._excluded = _compile(read_names(exclude, "exclude"), "exclude")

    def match(self, path: str) -> str | None:
        """The first pattern that covers a decoded path, or None."""
        found = None if self._excluded.fullmatch(path) else self._included.fullmatch(path)
        return self.patterns[found.lastindex - 1] if found and found.lastindex else None

    def excludes_another_spelling(self, path: str) -> bool:
        """Routers may overlook doubled and trailing slashes: Flask answers //admin with /admin."""
        plain = re.sub("//+", "/", path)
        return any(map(self._excluded.fullmatch, (plain, plain.removesuffix("/"))))


def _compile(patterns: list[str], option: str) -> re.Pattern[str]:
    for pattern in patterns:
        if not pattern.startswith(("/", "*")) or re.search(r"[?#{}<>]|\$$", pattern):
            raise ConfigError(
                f"{option} can't read {pattern!r}: give a path with no query, in which * stands for any "
                "text, such as '/agency/*'"
            )
    return re.compile("|".join(f"({_expression(each)})" for each in patterns) or "(?!)", re.DOTALL)


def _expression(pattern: str) -> str:
    """Atomic groups keep a long path from taking quadratic time with several stars."""
    first, *rest = (re.escape(unquote(part)) for part in pattern.split("*"))
    return (
        first + "".join(f"(?>.*?{part})" for part in rest[:-1]) + "".join(f".*{part}" for part in rest[-1:])
    )
