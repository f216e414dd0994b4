"""Loopback ports that stay free until their server starts, and while it restarts."""

import socket
import threading
from contextlib import suppress

_RANGE = range(12_000, 32_000)  # Below the ports that the system gives to clients and to `bind` with port 0.
_BLOCK = 100


def _bind(port):
    with suppress(OSError), socket.socket() as sock:
        sock.bind(("127.0.0.1", port))
        return socket.socket(fileno=sock.detach())


def _free_ports():
    """A process owns a block of ports by holding the first one until it exits."""
    for first in _RANGE[::_BLOCK]:
        if claim := _bind(first):
            claim.detach()
            for port in range(first + 1, first + _BLOCK):
                if probe := _bind(port):
                    probe.close()
                    yield port


_ports, _lock = _free_ports(), threading.Lock()


def free_port():
    with _lock:
        return next(_ports)
