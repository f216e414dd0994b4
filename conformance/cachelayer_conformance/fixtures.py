"""Caches on the `url` fixture's backend, for sync and async callers."""

from contextlib import ExitStack, suppress
from uuid import uuid4

import pytest

from cachelayer import BackendUnavailable, Cache, ConfigError
from cachelayer.testing import Probe
from cachelayer_conformance.faces import AsyncFace, LoopThread
from cachelayer_conformance.races import Clock, Origin

__all__ = ["cache", "cleanup", "clock", "connect", "is_async", "namespace", "open_cache", "origin", "other"]


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def namespace():
    return uuid4().hex


@pytest.fixture(params=["sync", "async"])
def is_async(request):
    return request.param == "async"


@pytest.fixture
def open_cache(namespace, cleanup):
    """Caches of one namespace, each with the state that a process of its own would have."""

    def close(cache):
        with suppress(BackendUnavailable, ConfigError):
            cache.close()
        Probe(cache).check_invariants()

    def open_cache(url, **options):
        cache = Cache(url, **{"namespace": namespace, "timeout": 5, **options})
        cleanup.callback(close, cache)
        return cache

    return open_cache


@pytest.fixture
def connect(open_cache, is_async, cleanup):
    """`open_cache`, for a test that runs with sync and with async callers."""
    if not is_async:
        return open_cache
    loop = LoopThread()
    cleanup.callback(loop.close)
    return lambda url, **options: AsyncFace(open_cache(url, **options), loop)


@pytest.fixture
def cache(connect, url):
    return connect(url)


@pytest.fixture
def other(connect, url):
    return connect(url)


@pytest.fixture
def origin():
    return Origin()


@pytest.fixture
def clock():
    return Clock()
