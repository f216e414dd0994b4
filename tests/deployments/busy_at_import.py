"""The app, doing at import all that would start a thread. Like `uwsgidecorators`, it may take the hook."""

import asyncio
import os
import threading

import uwsgi

from cachelayer.traffic import Lock
from tests.deployments import app
from tests.deployments.app import wsgi  # noqa: F401


@app.cache.cached(600, refresh_ahead=0.8)
def warm():
    app.note("warm loads", os.getpid())


warm.keep_warm()
app.rows.put("at import", 1)
asyncio.run(app.cache.aio.set("key", 1, 60))
with Lock(app.cache, "migrations"):
    pass
app.THREADS_AT_IMPORT = threading.active_count()
if "APP_TAKES_THE_HOOK" in os.environ:
    uwsgi.post_fork_hook = lambda: None
