"""A pool's two refusals differ only in their text, so these fail if Python changes it."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cachelayer import BackendUnavailable
from cachelayer.backend.threaded import in_pool


async def test_work_that_a_closed_pool_refuses_runs_on_the_loop():
    pool = ThreadPoolExecutor(1)
    pool.shutdown()
    assert await in_pool(pool, threading.get_ident) == threading.get_ident()


async def test_work_that_is_queued_without_a_thread_does_not_run_twice(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    runs = []
    with ThreadPoolExecutor(1) as pool:
        with monkeypatch.context() as patch, pytest.raises(BackendUnavailable, match="no worker thread"):
            patch.setattr(threading.Thread, "start", refuse)
            await in_pool(pool, lambda: runs.append("first"))
        await in_pool(pool, lambda: runs.append("second"))
    assert runs == ["first", "second"]
