"""An ASGI scope as a view may see it."""

from typing import Any

from cachelayer.web.watching import ADDRESS, Watch, Watched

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
_ROUTING = ("app", "route", "endpoint", "path_params", "fastapi", "starlette.", "session")


def watched_scope(scope: Any, watch: Watch, **replaced: object) -> Watched:
    def is_plain(name: str) -> bool:
        return name in _PLAIN or name.startswith(_ROUTING)

    def ask(name: str) -> bool:
        return is_plain(name) or watch.note(ADDRESS if name == "client" else f"scope.{name}")

    keyed, _ = watch.rules.sift(scope["headers"])
    headers = [(name, value.encode("latin-1") if isinstance(value, str) else value) for name, value in keyed]
    shown = {name: value for name, value in scope.items() if is_plain(name)}
    shown |= {"method": "GET", "query_string": watch.query.encode(), "headers": headers}
    return Watched(scope, shown | replaced, ask)
