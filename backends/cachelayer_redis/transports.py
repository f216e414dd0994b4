"""The ways that one store reaches its servers."""

from collections.abc import Awaitable
from typing import Any, Protocol

from cachelayer_redis.blocking import BlockingTransport
from cachelayer_redis.pipelined import PipelinedTransport
from cachelayer_redis.server import Server


class Transport(Protocol):
    def execute(self, packed: bytes, count: int) -> Awaitable[list[Any]]:
        """Send `count` packed commands, once, and return their replies, with error replies among them."""

    def close(self) -> None: ...


class Transports(dict[Server, Transport]):
    def __init__(self, blocking: bool) -> None:
        self._kind = BlockingTransport if blocking else PipelinedTransport

    def __missing__(self, server: Server) -> Transport:
        return self.setdefault(server, self._kind(server))

    def close(self) -> None:
        for transport in list(self.values()):
            transport.close()
