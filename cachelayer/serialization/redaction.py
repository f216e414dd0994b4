"""URLs as operators see them: without the parts that may be a password, a token or an address."""

import re

HIDDEN = "…"

_LONGEST_READ, _LONGEST_SHOWN = 1000, 200
_URL = re.compile(
    r"(?:(?P<scheme>[\w+.-]*:?//)(?:[^/?#]*@)?(?P<host>[^/?#]*))?(?P<path>[^?#]*)(?P<query>[^#]*)"
)
_comes_before_a_secret = re.compile(
    r"(?:^|[-_])(?:reset|tokens?|keys?|apikey|secrets?|password|verify|verification|confirm|activate|activation|"
    r"invites?|invitations?|unsubscribe|magic|otp|signed|share|hooks?|webhooks?)(?:$|[-_])",
    re.IGNORECASE,
).search
_looks_secret = re.compile(
    r"""
    .@ | .%40 | [;=]                                  # An address, or a parameter such as ;jsessionid=
    | [0-9a-fA-F]{8}-[0-9a-fA-F]{4}-                  # A UUID
    | [A-Za-z0-9]{24} | \d{12}
    | \d[A-Za-z]+\d+[A-Za-z] | [A-Za-z]\d+[A-Za-z]+\d # Letters and digits that take turns
    | (?<![A-Za-z0-9])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{14}
    | (?<![A-Za-z0-9])(?=[a-z0-9]*[A-Z])(?=[A-Z0-9]*[a-z])(?=[A-Za-z]*\d)[A-Za-z0-9]{8}
    | [a-z][A-Z]+[a-z]{1,2}[A-Z]+[a-z]{1,2}[A-Z]      # Cases that take turns faster than words do
    """,
    re.VERBOSE,
).search
_NOT_A_PORT = re.compile(r"(?<=:)(?!\d*$)[^\]]*$")  # The start of a password that has a slash.
_ESCAPE = re.compile("%(?!40)[0-9A-Fa-f]{2}")


def shown_name(name: str) -> str:
    """The name of a cookie, a header or a parameter. One that came without "=" may really be a value."""
    return _shown_word(name) if re.fullmatch(r"[\w.\[\]$%:-]{1,80}", name) else HIDDEN


def _shown_word(word: str) -> str:
    return HIDDEN if len(word) > _LONGEST_SHOWN or _looks_secret(_ESCAPE.sub("-", word)) else word


def shown_path(path: str) -> str:
    shown, follows_a_sign = [], False
    for segment in path[:_LONGEST_READ].split("/"):
        shown.append(HIDDEN if follows_a_sign and segment not in ("", "*") else _shown_word(segment))
        # A long name is an article's title, such as "how-to-reset-a-router".
        follows_a_sign |= segment.count("-") < 3 and bool(_comes_before_a_secret(segment))
    return _shortened("/".join(shown), len(path) > _LONGEST_READ)


def shown_url(url: str) -> str:
    """Of its query, only the names are shown, and numbers as small as a page's."""
    parts = _URL.match(url)
    assert parts  # Every part is optional.
    site = parts["scheme"] + _NOT_A_PORT.sub(HIDDEN, parts["host"][:_LONGEST_READ]) if parts["scheme"] else ""
    query = "&".join(map(_shown_parameter, filter(None, parts["query"][1:_LONGEST_READ].split("&"))))
    return _shortened(site + shown_path(parts["path"]) + "?" * bool(query) + query, False)


def _shown_parameter(parameter: str) -> str:
    name, equals, value = parameter.partition("=")
    return shown_name(name) + equals + (value if re.fullmatch(r"\d{0,3}|\*", value) else HIDDEN)


def _shortened(text: str, was_cut: bool) -> str:
    return text[:_LONGEST_SHOWN] + HIDDEN if was_cut or len(text) > _LONGEST_SHOWN else text
