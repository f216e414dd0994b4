"""One Memcached server, behind a bounded pool of pymemcache clients."""

import math
import queue
import ssl
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from pymemcache.client.base import Client
from pymemcache.exceptions import MemcacheError, MemcacheUnexpectedCloseError

from cachelayer.backend import Refused, idle
from cachelayer.backend.tls import CERTIFICATE_CURE
from cachelayer.errors import ConfigError

_MAX_CONNECTIONS = 32
_LONGEST_RELATIVE = 30 * 86_400
CHANGES_PER_TRIP = 500  # Unread replies mustn't fill the socket.

Storing = tuple[bytes, bytes, bytes, float, bytes]
"""`set`, `add` or `cas`; the key; the value; its life; and for `cas` the version."""
Change = tuple[bytes, bytes, bytes]
"""A command that is answered in one line: its verb, its key, and the rest."""
Step = Callable[["NodeClient", Any], Any]


def expiry(ttl: float) -> int:
    """The server's clock ticks in seconds, and it takes anything above 30 days for a date."""
    seconds = math.ceil(ttl) + 1
    return seconds if seconds <= _LONGEST_RELATIVE else min(int(time.time()) + seconds, 2**31 - 1)


def storing(verb: bytes, key: bytes, value: bytes, ttl: float, version: bytes = b"") -> Change:
    return verb, key, b" 0 %d %d %b\r\n%b" % (expiry(ttl), len(value), version, value)


class NodeClient(Client):  # type: ignore[misc]
    used = 0.0

    def fetch(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """A plain multi-get. With `get_many`, checking keys and parsing take as long as the round trip."""
        return self.receive_values(self.send_get(keys))

    def send_get(self, keys: Sequence[bytes]) -> Sequence[bytes]:
        if self.sock is None:
            self._connect()
        self.sock.sendall(b"get %b%b\r\n" % (self.key_prefix, (b" " + self.key_prefix).join(keys)))
        return keys

    def receive_values(self, keys: Sequence[bytes]) -> list[bytes | None]:
        prefix, values, at = self.key_prefix, {}, 0
        data = self._receive(0)
        while not data.startswith(b"END\r\n", at):
            line_end = data.find(b"\r\n", at)
            if line_end < 0:
                data, at = data[at:] + self._receive(0), 0
                continue
            _, key, _, size = data[at:line_end].split()  # An error reply makes this a ValueError.
            at = line_end + int(size) + 4
            while len(data) < at:
                data += self._receive(at - len(data))
            values[key] = data[line_end + 2 : at - 2]
        return [values.get(prefix + key) for key in keys]

    def store(self, commands: Sequence[Storing]) -> list[bool | None]:
        """Pipelined, which pymemcache offers only for `set`. None for an item that there is no room for."""
        stored = []
        for start in range(0, len(commands), CHANGES_PER_TRIP):
            some = [storing(*each) for each in commands[start : start + CHANGES_PER_TRIP]]
            for reply in self.receive_lines(self.send_changes(some)):
                if not reply.startswith((b"STORED", b"NOT_", b"EXISTS", b"SERVER_ERROR")):
                    raise ValueError(f"unexpected reply {reply[:60]!r}")
                stored.append(None if reply.startswith(b"SERVER_ERROR") else reply == b"STORED")
        return stored

    def send_changes(self, changes: Sequence[Change]) -> int:
        if self.sock is None:
            self._connect()
        prefix = self.key_prefix
        self.sock.sendall(
            b"".join([b"%b %b%b%b\r\n" % (verb, prefix, key, rest) for verb, key, rest in changes])
        )
        return len(changes)

    def receive_lines(self, count: int) -> list[bytes]:
        data = b""
        while data.count(b"\r\n") < count:
            data += self._receive(0)
        return data.splitlines()

    def _receive(self, expected: int) -> bytes:
        if data := self.sock.recv(expected + 2**16):
            return data  # type: ignore[no-any-return]
        raise MemcacheUnexpectedCloseError

    def drop_if_closed(self) -> None:
        """The next command then reconnects, so none is ever sent twice."""
        if self.sock:
            self.sock.settimeout(0)
            try:
                self.sock.recv(1)
            except (BlockingIOError, ssl.SSLWantReadError):
                self.sock.settimeout(self.timeout)
                return
            except OSError:
                pass
            self.close()

    __del__ = Client.close


class Node:
    def __init__(
        self,
        host: str,
        port: int,
        prefix: bytes,
        timeout: float,
        tls: ssl.SSLContext | None,
        worked: set[str],
    ) -> None:
        """The nodes of one cache share `worked`."""
        self.name = f"{host}:{port}"
        self.failure: str | None = None
        """Why it is out of use. Only `Membership` puts it back."""
        self._new_client: Callable[[], NodeClient] = lambda: NodeClient(
            (host, port),
            connect_timeout=timeout,
            timeout=timeout,
            no_delay=True,
            key_prefix=prefix,
            default_noreply=False,
            tls_context=tls,
        )
        self._worked = worked
        self._idle: list[NodeClient] = []
        self._permits: queue.SimpleQueue[None] = queue.SimpleQueue()
        for _ in range(_MAX_CONNECTIONS):
            self._permits.put(None)

    def call(self, command: Callable[..., Any], *args: Any, even_if_out: bool = False) -> Any:
        """Run a method of pymemcache's `Client`, once."""
        client = self._borrow()
        try:
            return self._run(client, command, args, even_if_out)
        finally:
            self._give_back(client)

    def _borrow(self) -> NodeClient:
        self._permits.get()
        try:
            return self._idle_client() or self._new_client()
        except BaseException:
            self._permits.put(None)
            raise

    def _idle_client(self) -> NodeClient | None:
        """If its connection may be dead, it is closed here, and the next command opens another."""
        try:
            client = self._idle.pop()
        except IndexError:
            return None
        idle_for = time.monotonic() - client.used
        if idle_for > idle.REPLACE_AFTER:
            client.close()
        elif idle_for > idle.CHECK_AFTER:
            client.drop_if_closed()
        return client

    def _give_back(self, client: NodeClient) -> None:
        self._idle.append(client)
        self._permits.put(None)

    def _run(self, client: NodeClient, command: Callable[..., Any], args: Any, even_if_out: bool) -> Any:
        if self.failure and not even_if_out:
            raise Refused(f"memcached://{self.name}: {self.failure}")
        try:
            client.used = time.monotonic()
            result = command(client, *args)
            self._worked.add(self.name)
            return result
        except (OSError, MemcacheError, ValueError) as error:
            client.close()
            raise self._translate(error) from None
        except BaseException:
            client.close()  # Its reply may be left unread.
            raise

    def _translate(self, error: Exception) -> Exception:
        text = str(error)[:200] or "the server closed the connection"
        if isinstance(error, ssl.SSLCertVerificationError) and not self._worked:
            return ConfigError(f"memcached://{self.name} can't be verified ({text}): {CERTIFICATE_CURE}")
        if isinstance(error, OSError | MemcacheUnexpectedCloseError):
            self.failure = text
            self.close()
        return Refused(f"memcached://{self.name}: {text}")

    def close(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().close()


def fan_out(questions: Mapping[Node, Any], *steps: Step) -> dict[Node, Any]:
    """Take each step on all the nodes before the next, so that their round trips take the time of one.

    A step gets what the one before it returned. A node's answer is the last step's, or a `Refused`.
    """
    answers, clients = dict(questions), dict[Node, NodeClient]()
    try:
        # In one order, so that no two callers wait for each other's connections.
        for node in sorted(questions, key=lambda node: node.name):
            clients[node] = node._borrow()
        for index, step in enumerate(steps):
            for node, client in clients.items():
                if not isinstance(answers[node], Refused):
                    try:
                        answers[node] = node._run(client, step, [answers[node]], even_if_out=index > 0)
                    except Refused as refusal:
                        answers[node] = refusal
        return answers
    except BaseException:
        for client in clients.values():  # Replies may be left unread.
            client.close()
        raise
    finally:
        for node, client in clients.items():
            node._give_back(client)
