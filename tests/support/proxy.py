"""A TCP relay in front of a real server, which can hold back traffic or cut it."""

import socket
import threading
from contextlib import suppress

from cachelayer_conformance.races import PATIENCE


class Hold:
    """Holds back the first matching request, or the reply to it, until released."""

    def __init__(self, request, what):
        self.request, self.what = request, what
        self.reached, self.released, self.passed = threading.Event(), threading.Event(), threading.Event()

    def block(self):
        self.reached.set()
        self.released.wait()

    def wait(self):
        assert self.reached.wait(PATIENCE)

    def release(self):
        self.released.set()


class Proxy:
    def __init__(self, port):
        self._port = port
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=128)
        self.port = self._listener.getsockname()[1]
        self.address = f"127.0.0.1:{self.port}"
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self._links, self._holds, self._waiting = [], [], []
        self.drops_messages = False
        self.drops_everything = False
        self.requests = []
        threading.Thread(target=self._accept, daemon=True).start()

    def hold(self, request, what="reply"):
        hold = Hold(request, what)
        self._holds.append(hold)
        self._waiting.append(hold)
        return hold

    def cut(self):
        """Break every open connection."""
        for link in list(self._links):
            for sock in link["sockets"]:
                with suppress(OSError):
                    sock.shutdown(socket.SHUT_RDWR)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        self.cut()
        for hold in self._holds:
            hold.release()
        for link in self._links:
            for sock in link["sockets"]:
                sock.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                try:
                    server = socket.create_connection(("127.0.0.1", self._port))
                except OSError:
                    client.close()
                    continue
                link = {"sockets": (client, server), "subscribed": False, "hold": None}
                self._links.append(link)
                for relay in (self._requests, self._replies):
                    threading.Thread(target=self._relay, args=(relay, link), daemon=True).start()

    def _relay(self, relay, link):
        with suppress(OSError):
            relay(link, *link["sockets"])
        for sock in link["sockets"]:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def _requests(self, link, client, server):
        while data := client.recv(2**20):
            self.requests.append(data)
            link["subscribed"] |= b"SUBSCRIBE" in data
            hold = next((hold for hold in self._waiting if hold.request in data), None)
            if hold:
                self._waiting.remove(hold)
                link["hold"] = hold
                if hold.what == "request":
                    hold.block()
            if not self.drops_everything:
                server.sendall(data)
            if hold and hold.what == "request":
                hold.passed.wait(PATIENCE)

    def _replies(self, link, client, server):
        while data := server.recv(2**20):
            if hold := link["hold"]:
                link["hold"] = None
                hold.block()
                hold.passed.set()
            if not (self.drops_everything or (self.drops_messages and link["subscribed"])):
                client.sendall(data)
