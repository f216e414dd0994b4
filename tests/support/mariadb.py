"""A real MariaDB on a free loopback port."""

import os
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, suppress

import pymysql

from cachelayer_conformance.races import eventually
from tests.support.ports import free_port

_SMALL = (
    "--innodb-buffer-pool-size=32M",
    "--innodb-log-file-size=8M",
    "--innodb-flush-log-at-trx-commit=0",
    "--innodb-file-per-table=0",
    "--debug-no-sync",
    "--character-set-server=utf8mb4",
)


def _find(program):
    if found := shutil.which(program, path=os.environ["PATH"] + os.pathsep + "/usr/sbin"):
        return found
    raise RuntimeError("MariaDB is not installed: `make test` installs it")


class MariaDBServer(ExitStack):
    """The user is `root`, with no password."""

    def __init__(self):
        super().__init__()
        self.port = free_port()
        folder = self.enter_context(tempfile.TemporaryDirectory(prefix="mariadb"))
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        options = ["--no-defaults", f"--datadir={folder}/data", f"--tmpdir={folder}", *_SMALL]
        options += ["--user=root"] * (os.geteuid() == 0)
        set_up = "--auth-root-authentication-method=normal", "--skip-test-db"
        subprocess.run([_find("mariadb-install-db"), *options, *set_up], check=True, **quiet)
        address = "--bind-address=127.0.0.1", f"--port={self.port}", f"--socket={folder}/socket"
        process = subprocess.Popen([_find("mariadbd"), *options, *address], **quiet)
        self.callback(process.wait)
        self.callback(process.kill)
        eventually(self._answers)

    def connect(self, database=None, **options):
        options = {"user": "root", "autocommit": True, **options}
        return pymysql.connect(host="127.0.0.1", port=self.port, database=database, **options)

    def _answers(self):
        with suppress(pymysql.OperationalError), self.connect():
            return True
        return False
