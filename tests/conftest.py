import os
from contextlib import ExitStack, suppress
from uuid import uuid4

import pytest
from hypothesis import HealthCheck, settings

from cachelayer import BackendUnavailable, Cache, ConfigError
from tests.support.faces import AsyncFace, LoopThread
from tests.support.proxy import Proxy
from tests.support.races import Clock, Origin
from tests.support.servers import RedisServer

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in list(os.environ):
        if name.startswith("CACHELAYER_"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="session")
def shared_redis():
    with RedisServer() as server:
        yield server


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def server(cleanup):
    """A Redis that the test may kill, freeze or fill."""
    return cleanup.enter_context(RedisServer())


@pytest.fixture
def proxy(server, cleanup):
    proxy = Proxy(server.port)
    cleanup.callback(proxy.close)
    return proxy


@pytest.fixture(params=["memory", "redis"])
def url(request):
    return "memory://tests" if request.param == "memory" else request.getfixturevalue("shared_redis").url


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
        check_invariants(cache)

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


def check_invariants(cache):
    engine = cache._engine
    local, entries = engine.local, engine.local.segments.all()
    assert local.segments.entries == len(entries) <= engine.settings.local_entries
    assert local.segments.bytes == sum(entry.size for entry in entries) <= engine.settings.local_bytes
    assert all(entry.source.table[entry.key] is entry for entry in entries)
    assert set(local._by_name) == {name for entry in entries for name in entry.names} - {b"*"}
