"""redis://, rediss:// and unix://: one standalone Redis."""

from cachelayer.backend import Backend, Context, Store, Subscription
from cachelayer_redis.blocking import BlockingTransport
from cachelayer_redis.feed import Feed
from cachelayer_redis.pipelined import PipelinedTransport
from cachelayer_redis.server import TLS_OPTIONS, Server
from cachelayer_redis.store import RedisStore


class RedisBackend(Backend):
    url_options = ("db", "username", "password", *TLS_OPTIONS)
    max_value_bytes = 32 * 2**20

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._server = Server(context)

    def open(self, *, blocking: bool) -> Store:
        transport = BlockingTransport(self._server) if blocking else PipelinedTransport(self._server)
        return RedisStore(self._server, self.context, transport)

    def subscribe(self) -> Subscription:
        return Feed(self._server)
