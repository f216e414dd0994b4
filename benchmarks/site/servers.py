"""uvicorn and gunicorn with one worker, from the environment that `make bench` makes for them."""

import sys
from pathlib import Path
from uuid import uuid4

from tests.support.servers import Listener

PYTHON = Path(sys.prefix) / "servers/bin/python"


def uvicorn(redis, factory):
    options = "--log-level=warning", "--lifespan=off", "--http=httptools", "--loop=uvloop", "--factory"
    return _serve(redis, (), "uvicorn", "--port={port}", *options, f"benchmarks.site.{factory}")


def gunicorn(redis, factory, threads, *variables):
    options = "--log-level=warning", "--no-control-socket", "--graceful-timeout=1", f"--threads={threads}"
    app = f"benchmarks.site.{factory}()"
    return _serve(redis, variables, "gunicorn", "--bind=127.0.0.1:{port}", *options, app)


def _serve(redis, variables, *command):
    if not PYTHON.exists():
        sys.exit(f"{PYTHON} is missing: `make bench ONLY=site` installs it")
    return Listener(
        "env", f"SITE_CACHE={redis.url}?namespace={uuid4().hex}", *variables, PYTHON, "-m", *command
    )
