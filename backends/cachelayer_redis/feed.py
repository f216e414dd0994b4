"""The namespace's pub/sub channel."""

import socket
from contextlib import suppress

from cachelayer.backend import Changes, Released, Subscription
from cachelayer_redis.blocking import Connection
from cachelayer_redis.server import BROKEN, Server, pack_command


class Feed(Subscription):
    def __init__(self, server: Server) -> None:
        self._server = server
        self._connection = Connection(server, server.greeting()[:-1])
        try:
            (reply,) = self._connection.exchange(pack_command(("SUBSCRIBE", server.channel)), 1)
            if isinstance(reply, Exception):
                raise reply
        except BROKEN as error:
            self.close()
            raise server.failure(error) from None

    def receive(self, timeout: float) -> Changes | Released | None:
        try:
            reply = self._connection.receive(timeout)
        except BROKEN as error:
            raise self._server.failure(error) from None
        if reply is False:
            return None
        match reply[-1].split():
            case [b"released", key]:
                return Released(key)
            case [b"invalidated", position, confirm, *names] if position.isdigit() and len(position) < 19:
                return Changes(int(position) - 1, int(position), names, confirm == b"1")
        return None

    def interrupt(self) -> None:
        with suppress(OSError):  # Already closed.
            socket.socket.shutdown(self._connection.socket, socket.SHUT_RDWR)

    def close(self) -> None:
        self._connection.close()
