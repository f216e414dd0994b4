"""Commands for sync callers: a bounded pool of connections.

hiredis speaks the protocol straight to the socket. redis-py's connection would add a tenth to each hit.
"""

import queue
import socket
import ssl
import time
from contextlib import suppress
from typing import Any

from cachelayer.backend import idle
from cachelayer.errors import BackendUnavailable
from cachelayer_redis.server import BROKEN, Server, new_reader, pack_command

_MAX_CONNECTIONS = 32
_RECEIVE_BYTES = 2**16


class Connection:
    def __init__(self, server: Server, opening: bool = True) -> None:
        """Without `opening`, it only logs in."""
        self._reader = new_reader()
        self._timeout = server.timeout
        self.used = time.monotonic()
        if server.locate:
            server.locate()
        self.epoch, endpoint = server.epoch, server.endpoint
        greeting = server.greeting() if opening else server.login
        try:
            if isinstance(endpoint, str):
                self.socket = socket.socket(socket.AF_UNIX)
                self.socket.settimeout(server.timeout)
                self.socket.connect(endpoint)
            else:
                self.socket = socket.create_connection(endpoint, server.timeout)
                self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                if server.tls:
                    self.socket = server.tls.wrap_socket(self.socket, server_hostname=endpoint[0])
            for command in greeting:
                if isinstance(reply := self.exchange(pack_command(command), 1)[0], Exception):
                    raise reply
        except BROKEN as error:
            self.close()
            raise server.failure(error, connecting=True) from None
        if opening:
            server.greeted(greeting)

    def exchange(self, packed: bytes, count: int) -> list[Any]:
        """The timeout applies to each step forward, so a large value may take longer."""
        sock, reader = self.socket, self._reader
        replies = []
        sent = sock.send(packed)
        while sent < len(packed):
            sent += sock.send(memoryview(packed)[sent:])
        while True:
            reader.feed(sock.recv(_RECEIVE_BYTES) or _closed())
            while (reply := reader.gets()) is not False:
                replies.append(reply)
                if len(replies) == count:
                    return replies

    def receive(self, timeout: float) -> Any:
        """Wait for what the server sends unasked. False if nothing came."""
        self.socket.settimeout(timeout)
        try:
            while (reply := self._reader.gets()) is False:
                self._reader.feed(self.socket.recv(_RECEIVE_BYTES) or _closed())
        except (TimeoutError, BlockingIOError, ssl.SSLWantReadError):
            return False
        finally:
            self.socket.settimeout(self._timeout)
        return reply

    def is_usable(self) -> bool:
        """Whether it is still open, after having been idle."""
        try:
            return time.monotonic() - self.used < idle.REPLACE_AFTER and self.receive(0) is False
        except BROKEN:
            return False

    def close(self) -> None:
        """Only this process's handle, with no shutdown: another process may have the connection too."""
        with suppress(AttributeError):  # It never got as far as a socket.
            self.socket.close()

    __del__ = close


def _closed() -> bytes:
    raise ConnectionError("the server closed the connection")


class BlockingTransport:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._idle: list[Connection] = []
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(_MAX_CONNECTIONS):
            self._permits.put(None)
        self._failures = 0

    async def execute(self, packed: bytes, count: int) -> list[Any]:
        failures, connection = self._failures, None
        self._permits.get()
        try:
            if failures != self._failures:
                raise BackendUnavailable(
                    f"{self._server.name} failed while this call waited for a connection"
                )
            now = time.monotonic()
            try:
                connection = self._idle.pop()
            except IndexError:
                connection = Connection(self._server)
            else:
                if connection.epoch != self._server.epoch or (
                    now - connection.used > idle.CHECK_AFTER and not connection.is_usable()
                ):
                    connection = Connection(self._server)
            replies = connection.exchange(packed, count)
            connection.used = now
            self._idle.append(connection)
            return replies
        except BaseException as error:
            if connection:  # Replies may be left unread.
                connection.close()
            if isinstance(error, (*BROKEN, BackendUnavailable)) and failures == self._failures:
                self._failures += 1
                self.close()
            if isinstance(error, BROKEN):
                raise self._server.failure(error) from None
            raise
        finally:
            self._permits.put(None)

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()
