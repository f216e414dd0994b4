"""What ties a view's pages to their URLs: the names that purge them, and what operators can look up."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from cachelayer.core.engine import Engine
from cachelayer.local.entries import Call
from cachelayer.serialization.names import PAGE
from cachelayer.serialization.page_names import for_every_host, names_of_page
from cachelayer.serialization.page_urls import Segments, escaped, parameters, public_host, segments
from cachelayer.serialization.redaction import shown_name
from cachelayer.web.http.adapter import ViewAdapter

_PATHS, _PARAMETERS, _LONGEST_REMEMBERED = 200, 20, 300


class PageRecords:
    def __init__(self, engine: Engine, view_name: str) -> None:
        self._reports, self._view = engine.pages, view_name
        self._reports.views.add(view_name)
        self.count = self._reports.count_request
        """Called with the path of each request without credentials, hits included."""
        self._names: dict[object, list[bytes]] = {}
        self._latest: dict[int, dict[str, int]] = {}
        """The parameters of each path's latest page. Only hashes of the paths and the values are kept."""

    def names(self, adapter: ViewAdapter, query: str) -> list[bytes]:
        """Every hit in the shared tier needs them, so they are remembered for ordinary URLs."""
        if any(map(adapter.header, ("forwarded", "x-forwarded-prefix"))):
            return self._work_out_names(adapter, query)
        hosts = adapter.header("host") or "", adapter.header("x-forwarded-host") or ""
        url = adapter.path, query, *hosts
        place = url, _drops_parameters(adapter), _root(getattr(adapter, "environ", adapter.request))
        if (names := self._names.get(place)) is None:
            names = self._work_out_names(adapter, query)
            if len(self._names) >= _PATHS:
                self._names = {}
            if sum(map(len, url)) <= _LONGEST_REMEMBERED:
                self._names[place] = names
        return names

    def _work_out_names(self, adapter: ViewAdapter, query: str) -> list[bytes]:
        public, inner = _paths(adapter)
        host, kept = _host(adapter), parameters(query.encode("latin-1", "replace")) if query else {}
        drops = _drops_parameters(adapter)
        names = [name for path in public for name in names_of_page(host, path, kept, drops)]
        if inner is not None:
            names += for_every_host(names_of_page(None, inner, kept, drops))
        return list(dict.fromkeys(names))

    def note_render(self, adapter: ViewAdapter, query: str, call: Call | None, reason: str) -> None:
        """`reason` says why the response isn't stored. It is empty for a page. A bypass has no `call`."""
        names = [name for name in call.names if name.startswith(PAGE)] if call else self.names(adapter, query)
        host = _host(adapter)
        url = (f"//{host}" if host else "") + escaped(adapter.path) + "?" * bool(query) + query
        key, variant = (call.key, call.variant) if call else (b"", b"")
        self._reports.note_render(names, self._view, url, key, variant, reason)
        if not reason:
            self._count_splits(hash((host, adapter.path)), query)

    def _count_splits(self, path: int, query: str) -> None:
        """Count the parameters in which a page differs from the last one of its path."""
        now: dict[str, int] = {}
        for name, _, value in (each.partition("=") for each in query.split("&")[:_PARAMETERS] if each):
            now[name[:100]] = hash((now.get(name[:100]), value))
        before = self._latest.get(path, now)
        if len(self._latest) >= _PATHS:
            self._latest = {}
        self._latest[path] = now
        for name in {name for name, _ in now.items() ^ before.items()}:
            self._reports.count_split(self._view, "query:" + shown_name(unquote(name)))


def _drops_parameters(adapter: ViewAdapter) -> bool:
    return adapter.declared_query is not None or adapter.rules.drops_parameters


def _host(adapter: ViewAdapter) -> str | None:
    """The host that the visitor asked for. None if that is in doubt."""
    given = [adapter.header("host") or ""]
    if forwarded := adapter.header("x-forwarded-host"):
        given += forwarded.replace("\n", ",").split(",")
    if "host=" in (adapter.header("forwarded") or "").lower():
        return None
    hosts = set(filter(None, map(public_host, given)))
    return hosts.pop() if len(hosts) == 1 else None


def _paths(adapter: ViewAdapter) -> tuple[list[Segments], Segments | None]:
    """The paths that a visitor may have asked for. And for a mounted app, the path inside the app."""
    path, root = segments(adapter.path), _root(getattr(adapter, "environ", adapter.request))
    has_root = path[: len(root)] == root  # Some servers put it in the path, and some don't.
    public, inner = ([path], path[len(root) :]) if has_root else ([path, root + path], path)
    if prefix := adapter.header("x-forwarded-prefix"):
        # Each proxy may have added its own. Some apps join them, and others take the last.
        prefixes = [segments(unquote(each.strip())) for each in prefix.replace("\n", ",").split(",")[-3:]]
        unapplied = [each for each in (*prefixes, sum(prefixes, ())) if each != root]
        public += [each + rest for each in unapplied for rest in (path, inner)]
    return list(dict.fromkeys(public)), None if inner in public else inner


def _root(request: Any) -> Segments:
    """Where the app is mounted, from a WSGI environment or an ASGI scope."""
    if root := request.get("SCRIPT_NAME"):
        with suppress(UnicodeError):  # Django has decoded it already.
            root = root.encode("latin-1").decode()
    else:
        root = request.get("app_root_path", request.get("root_path"))
    return segments(root) if root else ()
