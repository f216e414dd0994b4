"""`cachelayer admin`: the page on a server of its own."""

import socket
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from cachelayer.admin.api import MAX_BODY, Answer, Api
from cachelayer.cache import Cache
from cachelayer.errors import CacheError, ConfigError


def make_server(cache: Cache, host: str, port: int, token: str, metrics: bool) -> ThreadingHTTPServer:
    api, scrape = Api(cache, None, token), _scraper(cache) if metrics else None

    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            headers: Any = self.headers
            path, length = self.path.partition("?")[0].removeprefix("/"), headers.get("Content-Length", "")
            body = self.rfile.read(min(int(length[:9]), MAX_BODY + 1)) if length.isdecimal() else b""
            is_scrape = scrape and path == "metrics" and api.has_token(headers)
            answer = scrape() if scrape and is_scrape else api.answer(self.command, path, headers, body, None)
            with suppress(ConnectionError):
                self.send_response(answer.status)
                for header in (*answer.headers.items(), ("Content-Length", str(len(answer.body)))):
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else answer.body)

        do_POST = do_HEAD = do_GET

        def log_message(self, *_: Any) -> None:
            """No line for each request."""

    class Server(ThreadingHTTPServer):
        address_family = socket.AF_INET6 if ":" in host else socket.AF_INET

    try:
        return Server((host, port), Handler)
    except OverflowError:
        raise ConfigError("a port is from 0 to 65535") from None
    except OSError as error:
        raise CacheError(f"can't listen on {host} port {port}: {error}") from None


def _scraper(cache: Cache) -> Any:
    try:
        from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

        from cachelayer.admin.prometheus import CacheCollector
    except ImportError:
        raise ConfigError("--metrics needs the extra 'prometheus'") from None
    collector: Any = CacheCollector(cache, all_processes=True)
    return lambda: Answer(generate_latest(collector), 200, {"Content-Type": CONTENT_TYPE_LATEST})
