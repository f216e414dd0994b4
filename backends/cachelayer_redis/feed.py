"""The namespace's pub/sub channel."""

import socket
from contextlib import suppress

from redis import RedisError, ResponseError

from cachelayer.backend import Changes, Released, Subscription
from cachelayer_redis.blocking import connect
from cachelayer_redis.server import Server, pack_command


class Feed(Subscription):
    def __init__(self, server: Server) -> None:
        self._server = server
        self._connection = connect(server, server.greeting()[:-1])
        try:
            self._connection.send_packed_command([pack_command(("SUBSCRIBE", server.channel))], False)
            self._connection.read_response()
        except (RedisError, OSError) as error:
            self.close()
            raise server.failure(error, connecting=not isinstance(error, ResponseError)) from None

    def receive(self, timeout: float) -> Changes | Released | None:
        try:
            if not self._connection.can_read(timeout):
                return None
            reply = self._connection.read_response()
        except (RedisError, OSError) as error:
            raise self._server.failure(error) from None
        match reply[-1].split():
            case [b"released", key]:
                return Released(key)
            case [b"invalidated", position, confirm, *names] if position.isdigit() and len(position) < 19:
                return Changes(int(position) - 1, int(position), names, confirm == b"1")
        return None

    def interrupt(self) -> None:
        with suppress(OSError, AttributeError):  # Already closed.
            socket.socket.shutdown(self._connection._sock, socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.disconnect()
