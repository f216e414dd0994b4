"""The app under each real server, and a way to reach every one of its workers."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import pytest

from cachelayer_conformance.races import PATIENCE
from tests.support.ports import free_port

ROOT = Path(__file__).parents[2]


def uwsgi(*options, app="app"):
    program = Path(sys.executable).with_name("uwsgi")
    usual = "--http-socket=127.0.0.1:{port}", "--processes=2", "--need-app", "--disable-logging"
    return program, *usual, f"--home={sys.prefix}", f"--module=tests.deployments.{app}:wsgi", *options


def gunicorn(*options, app="app"):
    usual = "--bind=127.0.0.1:{port}", "--workers=2", "--no-control-socket"
    return sys.executable, "-m", "gunicorn", *usual, *options, f"tests.deployments.{app}:wsgi"


def uvicorn():
    usual = "--port={port}", "--workers=2", "--lifespan=off", "--no-access-log"
    patience = f"--timeout-worker-healthcheck={PATIENCE}"
    return sys.executable, "-m", "uvicorn", *usual, patience, "tests.deployments.app:asgi"


def celery(*options):
    alone = "--without-gossip", "--without-mingle", "--without-heartbeat", "--concurrency=2"
    return sys.executable, "-m", "celery", "--app=tests.deployments.tasks:celery", "worker", *alone, *options


class Site(ExitStack):
    def __init__(self, command, folder, url, workers=2, broker=None, **environment):
        super().__init__()
        self.folder, self.workers, self._broker = folder, workers, broker
        self._port, self._rounds = free_port(), count()
        (folder / "price").write_text("old")
        (folder / "count").write_text("0")
        environment |= {"APP_FOLDER": str(folder), "APP_URL": url, "APP_BROKER": broker or ""}
        self.process = subprocess.Popen(
            [str(part).format(port=self._port) for part in command],
            cwd=ROOT,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=self.enter_context((folder / "output").open("w")),
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.callback(self.process.wait)
        self.callback(os.killpg, self.process.pid, signal.SIGKILL)
        if broker:
            from celery import Celery

            self._celery = self.enter_context(Celery(broker=broker, set_as_current=False))

    def lines(self, log):
        path = self.folder / log
        return path.read_text().splitlines() if path.exists() else []

    def until(self, condition):
        give_up = time.monotonic() + 2 * PATIENCE
        while not (result := condition()):
            if time.monotonic() > give_up:
                pytest.fail("\n".join(["the condition never held", *self.lines("output")]))
            time.sleep(0.005)
        return result

    def each(self, action, meanwhile=None, workers=None):
        """Have each worker do something once, in a request. Return their results, by process id."""
        round, workers = self.folder / f"round{next(self._rounds)}", workers or self.workers
        round.mkdir()
        with ExitStack() as requests:
            sent, send_at = 0, 0

            def have_all_come():
                nonlocal sent, send_at
                if len(list(round.iterdir())) >= workers:
                    return True
                if time.monotonic() >= send_at and self._send(requests, round.name, action):
                    sent += 1
                    send_at = time.monotonic() + (sent >= workers) * min(0.005 * sent, 0.5)

            self.until(have_all_come)
            if meanwhile:
                meanwhile()
            self.until(lambda: len(list(round.glob("*/result"))) >= workers)
            (round / "end").touch()
        return {int(path.parent.name): json.loads(path.read_text()) for path in round.glob("*/result")}

    def results(self, action, **options):
        return list(self.each(action, **options).values())

    def _send(self, requests, round, action):
        if self._broker:
            return self._celery.send_task("take_part", (round, action))
        with suppress(ConnectionError):
            sock = requests.enter_context(socket.create_connection(("127.0.0.1", self._port)))
            sock.sendall(f"GET /{round}/{action} HTTP/1.0\r\n\r\n".encode())
            return True
