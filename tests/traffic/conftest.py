import asyncio

import pytest

from cachelayer_conformance.faces import LoopThread
from cachelayer_conformance.races import PATIENCE
from tests.support.processes import processes

ON_REDIS = ["redis", "sentinel", "cluster"]


@pytest.fixture
def call(is_async, cleanup):
    """Call a method, or await its twin under `aio`."""
    if not is_async:
        return lambda owner, method, *args, **kwargs: getattr(owner, method)(*args, **kwargs)
    cleanup.callback((thread := LoopThread()).close)

    def call(owner, method, *args, **kwargs):
        work = getattr(owner.aio, method)(*args, **kwargs)
        return asyncio.run_coroutine_threadsafe(work, thread.loop).result(PATIENCE)

    return call


@pytest.fixture(scope="session")
def four_processes():
    """Run a function in four processes at once. It gets a barrier first."""
    with processes.Manager() as manager, processes.Pool(4) as pool:
        barrier = manager.Barrier(4, timeout=PATIENCE)
        yield lambda function, *args: pool.starmap(function, [(barrier, *args)] * 4, chunksize=1)
