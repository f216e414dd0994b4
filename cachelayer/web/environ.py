"""The part of a visit that Flask and Django share, as both describe a request by a WSGI environment."""

from typing import Any

from cachelayer.web.rules import header_name
from cachelayer.web.visit import Visit
from cachelayer.web.watching import ABSENT, ADDRESS, HEADERS, Watch, Watched

_PLAIN = ("wsgi.", "SERVER_", "SCRIPT_NAME", "PATH_INFO", "GATEWAY_INTERFACE", "CONTENT_LENGTH")
_ADDRESSES = ("REMOTE_ADDR", "REMOTE_HOST")


def header_in(environ: dict[str, Any], name: str) -> str | None:
    variable = name.upper().replace("-", "_")
    return environ.get(variable if variable == "CONTENT_TYPE" else "HTTP_" + variable)


class EnvironVisit(Visit):
    environ: dict[str, Any]

    def header(self, name: str) -> str | None:
        return header_in(self.environ, name)

    def server(self) -> tuple[str, ...] | None:
        """Stands in the key for a Host header that is missing."""
        environ = self.environ
        return (
            None
            if "HTTP_HOST" in environ
            else (environ.get("SERVER_NAME", ""), str(environ.get("SERVER_PORT")))
        )

    def look_up(self, fact: str) -> object:
        return self.environ.get("REMOTE_ADDR" if fact == ADDRESS else fact.removeprefix("environ."), ABSENT)

    def show_all_headers(self, environ: Watched, watch: Watch) -> None:
        watch.note(HEADERS)
        for name in filter(header_name, self.environ):
            environ.get(name)

    def watched_environ(self, watch: Watch, **replaced: object) -> Watched:
        def ask(name: str) -> bool:
            if header := header_name(name):
                return header != "cookie" and watch.ask_for_header(header)
            return name.startswith(_PLAIN) or watch.note(ADDRESS if name in _ADDRESSES else f"environ.{name}")

        environ = self.environ
        shown = {
            name: v for name, v in environ.items() if name.startswith(_PLAIN) or watch.shows_header(name)
        }
        if cookies := watch.rules.sift_cookies(environ.get("HTTP_COOKIE", ""))[0]:
            shown["HTTP_COOKIE"] = cookies
        return Watched(
            environ, {**shown, "REQUEST_METHOD": "GET", "QUERY_STRING": watch.query, **replaced}, ask
        )
