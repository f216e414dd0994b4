"""A real redis-server on a free loopback port."""

import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tests.support.races import eventually


def free_port():
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return sock.getsockname()[1]


class RedisServer:
    def __init__(self, *options):
        self.program = shutil.which("redis-server")
        if not self.program:
            raise RuntimeError("redis-server is not installed: `make test` installs it")
        self._directory = tempfile.TemporaryDirectory(prefix="redis")
        self.directory = Path(self._directory.name)
        self.socket_path = self.directory / "socket"
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"
        self.options = [str(option) for option in options]
        self.client = redis.Redis(unix_socket_path=str(self.socket_path), retry=Retry(NoBackoff(), 0))
        self.start()

    def start(self):
        command = [self.program, "--port", str(self.port), "--bind", "127.0.0.1", "--save", ""]
        command += ["--dir", str(self.directory), "--unixsocket", str(self.socket_path), *self.options]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        eventually(self._answers)

    def _answers(self):
        assert self.process.poll() is None, "redis-server exited"
        try:
            return self.client.ping()
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.client.connection_pool.disconnect()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()
        self._directory.cleanup()

    def commands_during(self, action):
        """Return the commands that clients sent, and those that scripts ran, while `action` ran."""
        sent, scripted = [], []
        with self.client.monitor() as monitor:
            action()
            self.client.echo("end of the recording")
            while "end of the recording" not in (
                line := monitor.connection.read_response().decode("latin-1")
            ):
                source, _, command = line.partition("] ")
                if "unix:" not in source:
                    (scripted if source.endswith("lua") else sent).append(command.strip('"').split('" "'))
        return sent, scripted
