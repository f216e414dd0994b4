"""What of a request makes a page's key in front of a framework, where nobody sees what the app reads."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from cachelayer.web.http.encodings import accepts_gzip
from cachelayer.web.http.key_rules import CREDENTIAL, KEYED, KeyRules, Pairs, header_name

DECLARED = 256
"""It would be a credential, but `vary` or `ignore` says what to do with it."""

_NEGOTIATING = "accept", "accept-language"
_ALWAYS_KEYED = "accept-encoding", "forwarded", "x-forwarded-server"
_ALWAYS_CREDENTIALS = None, "authorization", "proxy-authorization"
_FOR_A_DOCUMENT = "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"
_is_for_a_document = re.compile(r"text/html\s*,\s*application/xhtml\+xml\s*,").match
_ADDRESS_OF_THE_SITE = re.compile(r"(?:host|proto)\s*=[^,;]*|,", re.IGNORECASE)


class FrontRules(KeyRules):
    def _header_role(self, native: str | bytes) -> int:
        role, name = super()._header_role(native), header_name(native)
        if name in _ALWAYS_KEYED or (name in _NEGOTIATING and not self.hides_header(name)):
            return KEYED
        if name not in _ALWAYS_CREDENTIALS and (self._varies_header(name) or self.hides_header(name)):
            return _declared(role)
        return role

    def _cookie_role(self, name: str) -> int:
        role = super()._cookie_role(name)
        return _declared(role) if self._varies_cookie(name) or self.hides_cookie(name) else role

    def credentials_in(self, headers: Iterable[tuple[Any, Any]]) -> Iterator[tuple[str, str]]:
        """The kind and name of each header and cookie that makes a request pass through."""
        for native, value in headers:
            if self.header_roles[native] & CREDENTIAL:
                yield "header", header_name(native) or native
            elif native in ("HTTP_COOKIE", b"cookie"):
                cookies = (value if isinstance(value, str) else value.decode("latin-1")).split(";")
                names = (cookie.partition("=")[0].strip() for cookie in cookies if "=" in cookie)
                yield from (("cookie", name) for name in names if self.cookie_roles[name] & CREDENTIAL)

    def normalized(self, headers: Pairs) -> Pairs:
        """The result of `select_headers`, without the differences that the page can't depend on."""
        keyed: list[tuple[object, str | None]] = []
        for native, value in headers:
            name, text = header_name(native), value if isinstance(value, str) else value.decode("latin-1")
            if name == "forwarded":
                keyed.append((native, "".join(_ADDRESS_OF_THE_SITE.findall(text))))
            elif name != "accept-encoding":
                keyed.append((native, self.shown(name, text)))
        return tuple(keyed)

    def shown(self, name: str | None, value: str) -> str | None:
        """What the app gets of a header while it renders a page for everyone. None is for nothing."""
        if name == "cookie":
            return self.select_cookies(value)[0] or None
        if name == "accept-encoding":
            return "gzip" if accepts_gzip(value) else None
        if name and name not in _ALWAYS_KEYED and self.hides_header(name):
            return None
        if name == "accept" and _is_for_a_document(value) and not self._varies_header(name):
            return _FOR_A_DOCUMENT  # Each browser lists other image formats.
        return value


def _declared(role: int) -> int:
    return role & ~CREDENTIAL | DECLARED if role & CREDENTIAL else role
