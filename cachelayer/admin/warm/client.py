"""GET requests that stay on the allowed hosts, and end in time."""

import http.client
import re
import socket
import ssl
import threading
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import NamedTuple
from urllib.parse import quote, urljoin, urlsplit

MAX_REDIRECTS = 5
_REDIRECTS = 301, 302, 303, 307, 308
_DEFAULT_PORTS = {"http": 80, "https": 443}
_LONGEST_URL = 8000
# What browsers leave unescaped.
_SAFE_IN_PATH, _SAFE_IN_QUERY = "/%:@!$&'()*+,;=[]|", "/%:@!$&()*+,;=[]|?^`{}\\"
_is_host = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*\.?|[0-9a-f]*:[0-9a-f:.]+").fullmatch


class Failure(Exception):
    """Why a URL gave no answer that can be used. The text has no secrets."""


class OtherHost(Failure):
    """The URL is on a host that the user hasn't allowed."""


class Url(NamedTuple):
    scheme: str
    host: str
    port: int
    target: str
    """The path and the query, escaped."""

    @property
    def site(self) -> str:
        """As in the Host header. So HTTP and HTTPS on their usual ports are one site."""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _DEFAULT_PORTS[self.scheme] else f"{host}:{self.port}"

    def __str__(self) -> str:
        return f"{self.scheme}://{self.site}{self.target}"


def read_url(text: str) -> Url:
    """Spell a URL as a browser would send it. Raises `Failure`."""
    try:
        parts = urlsplit(text.strip())
        host, port = ".".join(map(_ascii_label, (parts.hostname or "").split("."))), parts.port
        path, query = quote(parts.path or "/", _SAFE_IN_PATH), quote(parts.query, _SAFE_IN_QUERY)
    except ValueError:
        raise Failure("it isn't a valid URL") from None
    if parts.scheme not in _DEFAULT_PORTS:
        raise Failure("it doesn't start with http:// or https://")
    if parts.username is not None:
        raise Failure("it has a user or a password, and only public pages can be warmed")
    if not _is_host(host) or port == 0 or len(text) > _LONGEST_URL:
        raise Failure("it isn't a valid URL")
    return Url(parts.scheme, host, port or _DEFAULT_PORTS[parts.scheme], path + "?" * bool(query) + query)


def _ascii_label(label: str) -> str:
    """Python's `idna` codec follows the old standard, which turns some names into other sites' names."""
    label = unicodedata.normalize("NFKC", label).lower()
    return label if label.isascii() else "xn--" + label.encode("punycode").decode()


class Client:
    def __init__(self, sites: Iterable[str], timeout: float) -> None:
        self.sites, self._timeout = set(sites), timeout

    def check(self, url: Url) -> None:
        if url.site not in self.sites:
            raise OtherHost(f"it leads to another host: to allow that, add --host {url.site}")

    @contextmanager
    def get(self, url: Url, headers: Mapping[str, str]) -> Iterator[http.client.HTTPResponse]:
        """Follow redirects, and give the last response. Raises `Failure`, also while the body is read."""
        for _ in range(MAX_REDIRECTS + 1):
            self.check(url)
            with self._request(url, headers) as response:
                location = response.getheader("Location")
                if response.status not in _REDIRECTS or location is None:
                    yield response
                    return
            url = _redirected(url, location)
        raise Failure(f"it redirects more than {MAX_REDIRECTS} times")

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return ssl.create_default_context()

    @contextmanager
    def _request(self, url: Url, headers: Mapping[str, str]) -> Iterator[http.client.HTTPResponse]:
        connection = (
            http.client.HTTPSConnection(url.host, url.port, timeout=self._timeout, context=self._tls)
            if url.scheme == "https"
            else http.client.HTTPConnection(url.host, url.port, timeout=self._timeout)
        )
        try:
            connection.connect()
            with _deadline(connection.sock, self._timeout):
                connection.request("GET", url.target, headers={"User-Agent": "cachelayer-warm", **headers})
                with connection.getresponse() as response:
                    yield response
        except TimeoutError:
            raise Failure(f"it took longer than {self._timeout:g} s") from None
        except http.client.HTTPException as error:  # Its text may quote the response.
            raise Failure(f"the response is broken ({type(error).__name__})") from None
        except OSError as error:
            raise Failure(f"the connection failed: {error.strerror or type(error).__name__}") from None
        finally:
            connection.close()


def chunks(response: http.client.HTTPResponse) -> Iterator[bytes]:
    while chunk := response.read(65_536):
        yield chunk
    if response.length:  # Only a `read` without a size checks this.
        raise http.client.IncompleteRead(b"")


def _redirected(url: Url, location: str) -> Url:
    try:
        escaped = quote(location, _SAFE_IN_QUERY + "#'", "latin-1")  # Headers are decoded as Latin-1.
        return read_url(urljoin(str(url), escaped))
    except (Failure, ValueError):
        raise Failure("it redirects to something that isn't a page's URL") from None


@contextmanager
def _deadline(connected: socket.socket, seconds: float) -> Iterator[None]:
    """A socket's timeout starts again with each byte, so it doesn't end a response that trickles."""
    is_late = threading.Event()

    def interrupt() -> None:
        is_late.set()
        with suppress(OSError):
            socket.socket.shutdown(connected, socket.SHUT_RDWR)  # Beneath TLS, which the reader is using.

    timer = threading.Timer(seconds, interrupt)
    timer.daemon = True
    timer.start()
    try:
        yield
    except (OSError, http.client.HTTPException):
        if not is_late.is_set():
            raise
    finally:
        timer.cancel()
    if is_late.is_set():
        raise TimeoutError
