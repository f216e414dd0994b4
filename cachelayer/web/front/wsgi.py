"""A request to a WSGI app."""

from collections.abc import Iterable, Iterator
from http.client import responses as phrases
from io import BytesIO
from typing import Any, Self
from wsgiref.types import StartResponse, WSGIEnvironment

from cachelayer.web.front.adapter import AppResponse, FrontAdapter, may_be_kept
from cachelayer.web.http.adapter import Headers
from cachelayer.web.http.environ import header_in
from cachelayer.web.http.key_rules import header_name
from cachelayer.web.http.responses import values


class _Exchange:
    """Iterating over it gives the part of the body that hasn't been sent yet."""

    def __init__(self, app: Any, environ: WSGIEnvironment) -> None:
        self._status, self._headers, self._chunks = "", list[tuple[str, str]](), list[bytes]()
        self._result = app(environ, self._start_response)
        self._rest, self._is_closed = iter(self._result), False

    def _start_response(self, status: str, headers: list[tuple[str, str]], exc_info: Any = None) -> Any:
        if exc_info and self._chunks:
            raise exc_info[1]
        self._status, self._headers = status, list(headers)
        return self._chunks.append

    def read(self, max_body: int) -> AppResponse:
        size, is_complete = 0, False
        while not is_complete and (not self._status or (size <= max_body and self._is_finite(max_body))):
            if (chunk := next(self._rest, None)) is None:
                is_complete = True
            elif chunk:
                self._chunks.append(chunk)
                size += len(chunk)
        if not self._status:
            raise RuntimeError("the WSGI app didn't call start_response")
        body = b"".join(self._chunks) if is_complete else b""
        return AppResponse(int(self._status[:3]), self._headers, body, not is_complete, self)

    def _is_finite(self, max_body: int) -> bool:
        is_ready = isinstance(self._result, list | tuple) or getattr(self._result, "streaming", None) is False
        return bool(is_ready or values(self._headers, "content-length")) and may_be_kept(
            self._headers, max_body
        )

    def __iter__(self) -> Iterator[bytes]:
        yield b"".join(self._chunks)
        self._chunks[:] = [b""]
        for chunk in self._rest:  # noqa: UP028  # `yield from` would close it a second time.
            yield chunk

    def close(self) -> None:
        was_closed, self._is_closed = self._is_closed, True
        if not was_closed and hasattr(self._result, "close"):
            self._result.close()


class _Body(list[bytes]):
    """An app may do slow work in `close`, so the server calls that once the visitor has the page."""

    def __init__(self, chunks: list[bytes], exchange: _Exchange) -> None:
        super().__init__(chunks)
        self.close = exchange.close


class WsgiAdapter(FrontAdapter):
    def __init__(self, environ: WSGIEnvironment, wrapped: Any, max_body: int) -> None:
        super().__init__(environ, wrapped, max_body)
        self._exchanges: list[_Exchange] = []
        self.method, self.headers = environ["REQUEST_METHOD"], environ.items()
        self.query, script, path = (
            environ.get(name, "") for name in ("QUERY_STRING", "SCRIPT_NAME", "PATH_INFO")
        )
        self.path = decoded(script + path)
        server = None if "HTTP_HOST" in environ else (environ.get("SERVER_NAME"), environ.get("SERVER_PORT"))
        self.base_key = environ.get("wsgi.url_scheme"), server, script, path

    def header(self, name: str) -> str | None:
        return header_in(self.request, name)

    def peer_address(self) -> object:
        return self.request.get("REMOTE_ADDR")

    def detached(self) -> Self:
        return type(self)(dict(self.request), self._wrapped, self._max_body)

    async def exchange(self, app: Any) -> AppResponse:
        environ = {**self.request, "REQUEST_METHOD": "GET", "QUERY_STRING": self._shown_query}
        for native, value in self.request.items():
            if (name := header_name(native)) and (shown := self.rules.shown(name, value)) != value:
                environ[native] = shown
                if shown is None:
                    del environ[native]
        for name in {"RAW_URI", "REQUEST_URI"} & environ.keys():
            environ[name] = f"{environ[name].partition('?')[0]}?{self._shown_query}".removesuffix("?")
        environ["wsgi.input"] = BytesIO()
        environ.pop("wsgi.file_wrapper", None)  # uWSGI's sends the file by itself.
        self._exchanges.append(exchange := _Exchange(app, environ))
        return exchange.read(self._max_body)

    def native(self, status: int, headers: Headers) -> tuple[str, list[tuple[str, str]]]:
        return f"{status} {phrases.get(status, 'Unknown')}", list(headers)

    def send(self, response: AppResponse, start_response: StartResponse) -> Iterable[bytes]:
        start_response(*self.native(response.status, response.headers))
        chunks = [] if self.method == "HEAD" else [response.gzipped or response.body]
        if response.exchange is None:
            return chunks
        self._exchanges.remove(response.exchange)  # The server closes it.
        return response.exchange if response.is_stream and chunks else _Body(chunks, response.exchange)

    def abandon(self) -> None:
        while self._exchanges:
            self._exchanges.pop().close()


def decoded(path: str) -> str:
    return path if path.isascii() else path.encode("latin-1", "replace").decode(errors="replace")
