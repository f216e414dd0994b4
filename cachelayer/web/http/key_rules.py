"""Which parts of a request make a page's key: the options `query`, `vary`, `ignore` and `public`."""

import re
from collections.abc import Callable, Iterable
from copy import copy
from functools import cache, lru_cache
from operator import itemgetter
from typing import Any, NamedTuple
from urllib.parse import quote, unquote, unquote_to_bytes

from cachelayer.errors import ConfigError
from cachelayer.web import harmless

Matcher = Callable[[str], object]
Pairs = tuple[tuple[Any, Any], ...]

KEYED, CREDENTIAL, VALIDATOR, BODY, _COOKIES, SESSION_COOKIE = 1, 2, 4, 8, 16, 32
_MAX_REMEMBERED = 1000
_LONGEST_REMEMBERED = 500
_SERVERS_IDENTITY = {"REMOTE_USER", "SSL_CLIENT_S_DN", "SSL_CLIENT_CERT"}
HOLDERS = ("g.", "state.", "request.", "self.", "environ.", "scope.", "app.")
_name_of = itemgetter(0)


def matcher(patterns: Iterable[str]) -> Matcher:
    choices = [re.escape(pattern).replace(r"\*", ".*") for pattern in patterns]
    return re.compile("|".join(choices) or "(?!)", re.DOTALL).fullmatch


def _prefix_matcher(patterns: list[str]) -> Matcher:
    """Quicker than `matcher` for hundreds of names, if `*` comes only at their ends."""
    names, prefixes = frozenset(patterns), tuple(each[:-1] for each in patterns if each.endswith("*"))
    return lambda name: name in names or name.startswith(prefixes)


def read_names(names: object, option: str) -> list[str]:
    if isinstance(names, Iterable) and not isinstance(names, str | bytes):
        listed = list(names)
        if all(isinstance(name, str) and name for name in listed):
            return listed
    hint = ": a function goes in key=" if callable(names) and option == "vary" else ""
    raise ConfigError(f"{option} must be a list of names, such as {option}=['a', 'b']{hint}")


def header_name(native: str | bytes) -> str | None:
    """The lower-case name of an ASGI header or a WSGI variable. None for a variable that is no header."""
    if isinstance(native, bytes):
        return native.decode("latin-1").lower()
    if native.startswith("HTTP_") or native in ("CONTENT_TYPE", "CONTENT_LENGTH"):
        return native.removeprefix("HTTP_").lower().replace("_", "-")
    return None


_is_harmless_header = matcher(harmless.HEADERS.split())
_is_harmless_cookie = _prefix_matcher(harmless.COOKIES.split())
_is_address = matcher(harmless.ADDRESS_HEADERS.split())
_is_impersonal = matcher(harmless.IMPERSONAL_HEADERS.split())
_is_identity = matcher(harmless.IDENTITY_HEADERS.split())
_is_for_the_cache = matcher(harmless.CACHE_HEADERS.split())


class _Roles(dict[Any, int]):
    """Remembers the role of each name. Clients choose the names, so its size is bounded."""

    def __init__(self, work_out: Callable[[Any], int]) -> None:
        self._work_out = work_out

    def __missing__(self, name: Any) -> int:
        role = self._work_out(name)
        if len(self) >= _MAX_REMEMBERED:
            self.clear()
        if len(name) < 100:
            self[name] = role
        return role


class Framework(NamedTuple):
    """What a framework's settings say about the names in a request."""

    csrf_cookie: str | None = None
    session_cookie: str | None = None
    """Left out of the key. For a session with content, the rules are taken without this name."""
    tracks_language: bool = True
    """Whether the cache sees all that the app makes of `Accept-Language`."""


class KeyRules:
    _framework = Framework(tracks_language=False)

    def __init__(
        self, query: object, vary: object, ignore: object, public: object, has_own_key: bool = False
    ) -> None:
        if not isinstance(public, bool):
            raise ConfigError("public must be True or False")
        self.public, self.has_own_key = public, has_own_key
        varied = _by_kind(vary, "vary", "header", ("header", "cookie", "query"))
        ignored = _by_kind(ignore, "ignore", "", ("header", "cookie", "query", "context", "set-cookie"))
        self.ignored = frozenset(ignored[""])
        """Parameters of the view, and what middleware left for it, such as "g.db"."""
        self._varies_header, self._varies_cookie = matcher(varied["header"]), matcher(varied["cookie"])
        self._ignores_header, self.hides_cookie = matcher(ignored["header"]), matcher(ignored["cookie"])
        self.ignores_context = matcher(ignored["context"])
        self.drops_cookie = matcher(ignored["set-cookie"])
        self.ignores_values = bool(self.ignored or ignored["context"] or has_own_key)
        """Whether the view gets a value that isn't in the key."""
        if strays := [name for name in self.ignored if "." in name and not name.startswith(HOLDERS)]:
            raise ConfigError(
                f"ignore can't read {strays[0]!r}: it must start with one of {', '.join(HOLDERS)}"
            )
        named = None if query is None else read_names(query, "query")
        if joined := [name for name in named or () if re.search("[,&=]", name)]:
            raise ConfigError(f"query can't read {joined[0]!r}: give one name in each item")
        self.named_query = None if named is None else matcher([*named, *varied["query"]])
        self.drops_parameters = named is not None or bool(ignored["query"])
        """Whether the key leaves out more of the query than the tracking parameters."""
        is_dropped, is_varied = (
            matcher([*harmless.QUERY.split(), *ignored["query"]]),
            matcher(varied["query"]),
        )
        self.any_query: Matcher = lambda name: is_varied(name) or not is_dropped(name)
        self._with_varied = cache(lambda declared: lambda name: is_varied(name) or declared(name))
        self.header_roles, self.cookie_roles = _Roles(self._header_role), _Roles(self._cookie_role)
        self.meaning = public, varied, ignored, named
        self._within: dict[Framework, KeyRules] = {}

    def within(self, framework: Framework) -> "KeyRules":
        """The rules for a view inside a framework, where fewer names have to be in the key."""
        rules = self._within.get(framework)
        if rules is None:
            if len(self._within) >= _MAX_REMEMBERED:  # Flask lets an app choose names for each request.
                self._within.clear()
            rules = copy(self)
            rules._framework = framework
            rules.header_roles, rules.cookie_roles = _Roles(rules._header_role), _Roles(rules._cookie_role)
            self._within[framework] = rules
        return rules

    def query_matcher(self, declared: Matcher | None) -> Matcher:
        return self.named_query or (self._with_varied(declared) if declared else self.any_query)

    def hides_header(self, name: str) -> bool:
        return bool(_is_for_the_cache(name) or self._ignores_header(name))

    def _header_role(self, native: str | bytes) -> int:
        name = header_name(native)
        if name is None:
            return (CREDENTIAL if self.public else CREDENTIAL | KEYED) if native in _SERVERS_IDENTITY else 0
        if name == "cookie":
            return _COOKIES
        if name in ("content-length", "transfer-encoding"):
            return BODY
        if _is_for_the_cache(name):
            return VALIDATOR if name.startswith("if-") else 0
        if _is_address(name):
            return KEYED
        # What is ignored may still be a credential, on which a guard or middleware has acted.
        is_harmless = _is_harmless_header(name)
        is_harmless = is_harmless or (name == "accept-language" and self._framework.tracks_language)
        is_impersonal = is_harmless or (_is_impersonal(name) and not _is_identity(name))
        is_keyed = self._varies_header(name) or not (is_harmless or self.public or self._ignores_header(name))
        return (KEYED if is_keyed else 0) | (0 if is_impersonal else CREDENTIAL)

    def _cookie_role(self, name: str) -> int:
        if (is_harmless := _is_harmless_cookie(name)) or self.hides_cookie(name):
            return (KEYED if self._varies_cookie(name) else 0) | (0 if is_harmless else CREDENTIAL)
        if self._varies_cookie(name) or self._varies_header("cookie"):
            return CREDENTIAL | KEYED
        if name == self._framework.csrf_cookie:
            return 0
        if self.public:
            return CREDENTIAL
        # Even for an empty session, middleware may send the cookie back, which no proxy may share.
        return CREDENTIAL | (SESSION_COOKIE if name == self._framework.session_cookie else KEYED)

    def _session_role(self) -> int:
        name = self._framework.session_cookie
        return self.cookie_roles[name] if name else 0

    def select_headers(self, headers: Iterable[tuple[Any, Any]]) -> tuple[Pairs, int]:
        """Return the headers and cookies that are in the key, and the roles that any of them has."""
        keyed, found = self.scan_headers(headers)
        keyed.sort(key=_name_of)
        return tuple(keyed), found

    def scan_headers(self, headers: Iterable[tuple[Any, Any]]) -> tuple[list[tuple[Any, Any]], int]:
        """`select_headers`, in the order in which they came."""
        roles, keyed, found = self.header_roles, [], 0
        for name, value in headers:
            if role := roles[name]:
                if role == _COOKIES:
                    value, role = self.select_cookies(value)
                elif role == BODY and value in (("0", "") if type(value) is str else (b"0",)):
                    continue
                found |= role
                if role & KEYED:
                    keyed.append((name, value))
        return keyed, found

    def select_cookies(self, header: str | bytes) -> tuple[str, int]:
        text = header if isinstance(header, str) else header.decode("latin-1")
        roles, keyed, found, has_quotes = self.cookie_roles, [], 0, '"' in text
        for cookie in text.split(";"):
            # Parsers disagree on where such a cookie ends.
            if has_quotes and (cookie.count('"') % 2 or '\\"' in cookie):
                return text, KEYED | CREDENTIAL | self._session_role()
            if (cookie := cookie.strip(" ")) and (role := roles[name := cookie.partition("=")[0]]):
                found |= role
                if role & KEYED:
                    keyed.append((name, cookie))
        if not keyed:
            return "", found
        keyed.sort(key=_name_of)
        return "; ".join([cookie for _, cookie in keyed]), found


def _by_kind(names: object, option: str, plain: str, kinds: tuple[str, ...]) -> dict[str, list[str]]:
    """Sort "cookie:lang" and the like by their prefixes."""
    sorted_out: dict[str, list[str]] = {kind: [] for kind in (plain, *kinds)}
    for text in read_names(names, option):
        kind, colon, name = text.partition(":")
        kind, name = (kind.strip().lower(), name.strip()) if colon else (plain, text)
        if kind not in sorted_out or not name or (kind == "header" and not re.fullmatch(r"[\w*-]+", name)):
            forms = ", ".join(f"'{each}:name'" for each in kinds)
            raise ConfigError(f"{option} can't read {text!r}: give one name in each item, as in {forms}")
        sorted_out[kind].append(name.lower() if kind == "header" else name)
    return sorted_out


def canonical_query(query: str, matters: Matcher) -> str:
    """The parameters that matter, by name, in one spelling. The values of one name keep their order."""
    return (_remembered if len(query) <= _LONGEST_REMEMBERED else _canonical)(query, matters)


def _canonical(query: str, matters: Matcher) -> str:
    kept = []
    for parameter in filter(None, query.replace("+", " ").split("&")):
        name, equals, value = parameter.partition("=")
        name = _respelled(name)
        if matters(unquote(name)):
            kept.append((name, name + equals + _respelled(value)))
    return "&".join([parameter for _, parameter in sorted(kept, key=_name_of)])


def _respelled(text: str) -> str:
    return quote(unquote_to_bytes(text.encode("latin-1", "backslashreplace")), safe="")


_remembered = lru_cache(_MAX_REMEMBERED)(_canonical)
