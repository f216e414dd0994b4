"""The promises under real app servers, for an app that has used its cache before they fork or patch."""

import os
import signal

import pytest

from tests.deployments.sites import Site, celery, gunicorn, uvicorn, uwsgi
from tests.support.servers import MemcachedServer, RedisServer

GTHREAD, GEVENT = ("-k", "gthread", "--threads=4"), ("-k", "gevent")
ON_REDIS = {
    "uwsgi": uwsgi("--master"),
    "uwsgi threads": uwsgi("--master", "--threads=4"),
    "uwsgi lazy": uwsgi("--master", "--lazy-apps"),
    "uwsgi without a master": uwsgi(),
    "gunicorn sync": gunicorn(),
    "gunicorn sync preload": gunicorn("--preload"),
    "gunicorn gthread": gunicorn(*GTHREAD),
    "gunicorn gthread preload": gunicorn(*GTHREAD, "--preload"),
    "gunicorn gevent": gunicorn(*GEVENT),
    "gunicorn gevent preload": gunicorn(*GEVENT, "--preload"),
    "gunicorn gevent patched first": gunicorn(*GEVENT, "--preload", app="patched_first"),
    "uvicorn": uvicorn(),
    "celery prefork": celery("--pool=prefork"),
    "celery gevent": celery("--pool=gevent"),
}
PROFILES = [f"user {user}" for user in range(50)]


def check_values_and_loads(site):
    assert all(profiles == PROFILES for profiles in site.results("profiles"))

    def end_the_load():
        site.until(lambda: len(site.lines("callers")) == site.workers and site.lines("loads"))
        (site.folder / "end of the load").touch()

    assert site.results("slow", meanwhile=end_the_load) == [["slow 0"] * 5] * site.workers
    assert len(site.lines("loads")) == 1


def check_local_copies(site, old, new):
    site.until(lambda: site.results("price") == [[old, True]] * site.workers)
    (site.folder / "price").write_text(new)
    assert all(result is True for result in site.results("invalidate", workers=1))
    assert [price for price, _ in site.results("price")] == [new] * site.workers


def check_limits_and_writes(site):
    assert sum(site.results("limit")) == 5
    written = site.each("write")
    assert list(written.values()) == [True] * site.workers
    assert set(site.lines("saved")) >= {f"{pid}.{number}" for pid in written for number in range(3)}
    assert site.results("errors") == [0] * site.workers
    assert not [line for line in site.lines("output") if "Traceback" in line or "never awaited" in line]


@pytest.mark.parametrize("name", ON_REDIS)
def test_on_redis(name, server, proxy, tmp_path, cleanup):
    broker = cleanup.enter_context(RedisServer()).url if "celery" in name else None
    workers = 1 if name == "celery gevent" else 2
    with Site(ON_REDIS[name], tmp_path, proxy.url, workers, broker) as site:
        check_values_and_loads(site)
        site.each("count")
        assert site.lines("count") == [str(3 * workers)]
        proxy.drops_messages = True  # So that only waiting can make the next read right.
        check_local_copies(site, "old", "new")
        proxy.drops_messages = False
        check_limits_and_writes(site)

        server.kill()
        (tmp_path / "price").write_text("after the restart")
        server.start()
        check_local_copies(site, "after the restart", "last")


@pytest.mark.parametrize("name", ["uwsgi", "gunicorn gevent preload"])
def test_on_memcached(name, tmp_path):
    with MemcachedServer() as node, Site(ON_REDIS[name], tmp_path, f"memcached://{node.address}") as site:
        check_values_and_loads(site)
        check_local_copies(site, "old", "new")
        check_limits_and_writes(site)


@pytest.mark.parametrize("options", ["--master", "", "--master --py-call-uwsgi-fork-hooks"])
def test_a_uwsgi_master_runs_no_thread_and_leaves_its_schedules_to_the_workers(server, tmp_path, options):
    with Site(uwsgi(*options.split(), app="busy_at_import"), tmp_path, server.url) as site:
        (loader,) = site.until(lambda: site.lines("warm loads"))
        threads = site.each("threads_at_import")
        assert int(loader) in threads
        assert list(threads.values()) == [1, 1]
        assert site.lines("saved") == ["at import"]


def test_a_respawned_uwsgi_worker_has_nothing_of_the_masters(server, tmp_path):
    command = uwsgi("--master", "--forkbomb-delay=0", app="busy_at_import")
    with Site(command, tmp_path, server.url, APP_TAKES_THE_HOOK="1") as site:
        check_local_copies(site, "old", "new")
        for pid in (first := site.each("price")):
            os.kill(pid, signal.SIGKILL)
        second = site.each("price")
        assert not set(first) & set(second)
        assert [price for price, _ in second.values()] == ["new", "new"]
        check_values_and_loads(site)
        assert site.until(lambda: site.lines("warm loads"))


def test_a_uwsgi_mule(server, tmp_path):
    mule = "from tests.deployments import app; app.note('mule', app.profiles()); app.wait_for('the end')"
    (tmp_path / "mule.py").write_text(mule)
    with Site(uwsgi("--master", f"--mule={tmp_path}/mule.py"), tmp_path, server.url) as site:
        check_values_and_loads(site)
        assert site.until(lambda: site.lines("mule")) == [str(PROFILES)]


def test_a_uwsgi_worker_starts_empty_on_memory(tmp_path):
    with Site(uwsgi("--master"), tmp_path, "memory://") as site:
        site.each("threads_at_import")
        (tmp_path / "price").write_text("new")
        assert site.results("price") == [["new", False]] * 2
        assert site.results("price") == [["new", True]] * 2
