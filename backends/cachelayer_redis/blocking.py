"""Commands for sync callers: a bounded pool of redis-py connections."""

import time
from queue import SimpleQueue
from typing import Any

from redis import RedisError, ResponseError
from redis.connection import AbstractConnection

from cachelayer.errors import BackendUnavailable
from cachelayer_redis.server import Server, pack_command

_MAX_CONNECTIONS = 32
_CHECK_AFTER_IDLE = 0.01
_CHUNK_BYTES = 2**20


def connect(server: Server, commands: list[tuple[Any, ...]]) -> Any:
    connection: Any = server.connection()
    try:
        for command in commands:
            connection.send_packed_command([pack_command(command)], False)
            connection.read_response()
    except (RedisError, OSError) as error:
        connection.disconnect()
        raise server.failure(error, connecting=True) from None
    return connection


class BlockingTransport:
    def __init__(self, server: Server) -> None:
        self._server = server
        self._idle: list[tuple[AbstractConnection, float]] = []
        self._permits: SimpleQueue[None] = SimpleQueue()
        for _ in range(_MAX_CONNECTIONS):
            self._permits.put(None)
        self._failures = 0

    async def execute(self, packed: bytes, count: int) -> list[Any]:
        """Send `count` packed commands and return their replies, with error replies among them."""
        failures = self._failures
        self._permits.get()
        connection = None
        try:
            if failures != self._failures:
                raise BackendUnavailable(
                    f"{self._server.name} failed while this caller waited for a connection"
                )
            connection = self._take()
            connection.send_packed_command([packed] if len(packed) < _CHUNK_BYTES else _chunks(packed), False)
            replies = []
            for _ in range(count):
                try:
                    replies.append(connection.read_response())
                except ResponseError as error:
                    replies.append(error)
            self._idle.append((connection, time.monotonic()))
            connection = None
            return replies
        except (RedisError, OSError) as error:
            self._fail()
            raise self._server.failure(error) from None
        finally:
            self._permits.put(None)
            if connection:  # Replies may be left unread.
                connection.disconnect()

    def _take(self) -> Any:
        while self._idle:
            try:
                connection, used = self._idle.pop()
            except IndexError:
                break
            if time.monotonic() - used < _CHECK_AFTER_IDLE or _is_open(connection):
                return connection
            connection.disconnect()  # type: ignore[no-untyped-call]
        try:
            connection = connect(self._server, self._server.greeting())
        except BackendUnavailable:
            self._fail()
            raise
        self._server.has_worked = True
        return connection

    def _fail(self) -> None:
        self._failures += 1
        self.close()

    def close(self) -> None:
        while True:
            try:
                connection, _ = self._idle.pop()
            except IndexError:
                return
            connection.disconnect()  # type: ignore[no-untyped-call]


def _is_open(connection: AbstractConnection) -> bool:
    try:
        return not connection.can_read()
    except (RedisError, OSError):
        return False


def _chunks(packed: bytes) -> list[memoryview]:
    """The timeout then applies to each megabyte, not to the whole."""
    view = memoryview(packed)
    return [view[start : start + _CHUNK_BYTES] for start in range(0, len(view), _CHUNK_BYTES)]
