"""An ASGI scope as a view may see it."""

from typing import Any

from cachelayer.web.http.tracking import ADDRESS, QUERY, SESSION, TrackedDict, Tracker

_PLAIN = {
    "type",
    "asgi",
    "http_version",
    "scheme",
    "server",
    "path",
    "root_path",
    "app_root_path",
    "extensions",
}
_ROUTING = ("app", "route", "endpoint", "path_params", "fastapi", "starlette.")
_DEPENDENCIES = {"client": ADDRESS, "session": SESSION, "query_string": QUERY}


def header_in(headers: Any, name: str) -> str | None:
    """A header's value. If it was sent more than once, each value is on a line of its own."""
    wanted = name.encode("latin-1", "replace")
    values = [value for other, value in headers if other == wanted]
    return b"\n".join(values).decode("latin-1") if values else None


def tracked_scope(
    scope: Any, tracker: Tracker, wider_query: str | None = None, **replaced: object
) -> TrackedDict:
    """`wider_query` is for a view that looks at the query itself, and so may want more than it declared."""

    def is_plain(name: str) -> bool:
        return name in _PLAIN or name.startswith(_ROUTING)

    def ask(name: str) -> bool:
        return is_plain(name) or tracker.note(_DEPENDENCIES.get(name, f"scope.{name}"))

    keyed, _ = tracker.rules.select_headers(scope["headers"])
    headers = [(name, value.encode("latin-1") if isinstance(value, str) else value) for name, value in keyed]
    shown = {name: value for name, value in scope.items() if is_plain(name)}
    shown |= {"method": "GET", "headers": headers}
    if wider_query is None:
        shown["query_string"] = tracker.query.encode()
    tracked = TrackedDict(scope, shown | replaced, ask)
    tracked.instead["query_string"] = (wider_query or "").encode()
    return tracked
