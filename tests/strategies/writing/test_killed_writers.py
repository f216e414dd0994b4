"""Write-through and write-behind across real processes, against a real SQLite database."""

import os
import signal

import pytest

from cachelayer import Cache, WriteThrough
from cachelayer_conformance.races import PATIENCE, eventually
from tests.support.kills import connect, write_under_kills
from tests.support.processes import SHORT_LEASE, processes


@pytest.mark.parametrize("on_sqlite", [False, True], ids=["stream", "sqlite"])
@pytest.mark.parametrize(
    ("writes", "kills", "lease"),
    [
        pytest.param(2000, 6, SHORT_LEASE, id="short"),
        pytest.param(100_000, 45, None, id="long", marks=[pytest.mark.chaos, pytest.mark.timeout(900)]),
    ],
)
def test_no_acknowledged_write_is_lost_and_the_last_wins(tmp_path, on_sqlite, writes, kills, lease):
    assert write_under_kills(tmp_path, writes, kills, on_sqlite, lease=lease) == ([], kills // 3)


@pytest.fixture
def database(tmp_path):
    with connect(tmp_path / "database") as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE rows (key PRIMARY KEY, value)")
    return tmp_path / "database"


def load(database, key):
    with connect(database) as db:
        return dict(db.execute("SELECT * FROM rows")).get(key)


def through(cache, database, before=bool, after=bool):
    def save(key, value):
        before()
        with connect(database) as db, db:
            db.execute("REPLACE INTO rows VALUES (?, ?)", (key, value))
        after()

    return WriteThrough(cache, "rows", load=lambda key: load(database, key), save=save, ttl=3600)


def die_after_the_commit(url, namespace, database, pipe):
    def wait_for_a_read():
        pipe.send("saving"), pipe.recv()

    cache = Cache(url, namespace=namespace)
    through(cache, database, wait_for_a_read, lambda: os.kill(os.getpid(), signal.SIGKILL)).put(1, "new")


@pytest.mark.parametrize("kind", ["redis", "memcached"])
def test_a_writer_is_killed_between_the_database_and_the_cache(
    request, kind, open_cache, namespace, database
):
    url, (mine, theirs) = request.getfixturevalue(f"shared_{kind}").url, processes.Pipe()
    rows = through(open_cache(url, local_entries=0), database)
    rows.put(1, "old")
    writer = processes.Process(target=die_after_the_commit, args=(url, namespace, database, theirs))
    writer.start()
    assert mine.poll(PATIENCE) and rows.get(1) == "old"
    mine.send("go on"), writer.join()
    assert rows.get(1) == load(database, 1) == "new"


def write_and_read(url, namespace, database, everyone):
    with Cache(url, namespace=namespace, timeout=5) as cache:
        rows = through(cache, database)
        for key in range(30):
            everyone.wait(PATIENCE)
            rows.get(key), rows.put(key, os.getpid()), rows.get(key)


@pytest.mark.parametrize("kind", ["redis", "cluster"])
def test_concurrent_writers_leave_cache_and_database_agreeing(request, kind, open_cache, namespace, database):
    arguments = request.getfixturevalue(f"shared_{kind}").url, namespace, database, processes.Barrier(4)
    writers = [processes.Process(target=write_and_read, args=arguments) for _ in range(4)]
    for writer in writers:
        writer.start()
    assert [writer.join() or writer.exitcode for writer in writers] == [0] * 4
    rows = through(open_cache(arguments[0]), database)
    assert [rows.get(key) for key in range(30)] == [load(database, key) for key in range(30)]
    assert rows._table_cache.source.loads < 30


def test_in_a_deferred_block_nothing_uncommitted_is_cached(open_cache, database):
    cache = open_cache("memory://")
    rows = through(cache, database)
    rows.put(1, "old")
    with cache.deferred():
        rows.put(1, "new")
        assert rows.get(1) == "old"
    assert rows.get(1) == "new"


def test_a_write_goes_ahead_while_the_server_is_away(open_cache, server, database):
    rows = through(open_cache(server.url, timeout=0.1), database)
    rows.put(1, "old")
    server.freeze()
    assert (rows.put(1, "new"), rows.get(1)) == (False, "new")
    server.thaw()
    other = through(open_cache(server.url, local_entries=0), database)
    eventually(lambda: other.get(1) == "new")
