"""Write-behind into a real SQLite database, while writers, flushers and Redis are killed at random."""

import logging
import random
import sqlite3
import time
from contextlib import closing

from cachelayer import BackendUnavailable, Cache, WriteBehind
from cachelayer_conformance.races import eventually
from tests.support.processes import processes, set_leases
from tests.support.servers import RedisServer

WRITERS = 4
HOT_KEYS = 10


def connect(path):
    db = sqlite3.connect(path, timeout=30)
    db.execute("PRAGMA synchronous = OFF")  # Processes are killed here, not the machine.
    return closing(db)


def key_of(writer, number):
    """Every other write has a key of its own, so that its loss can't hide behind a later one."""
    return f"{writer}:{number}" if number % 2 else f"{writer}:hot{number // 2 % HOT_KEYS}"


def open_rows(cache, journal, database):
    def save_many(values):
        with connect(database) as db, db:
            db.executemany("REPLACE INTO rows VALUES (?, ?)", values.items())

    options = {"journal": journal, "ttl": 60, "max_delay": "50ms", "batch_size": 100}
    return WriteBehind(cache, "rows", load=str, save_many=save_many, **options)


def _write(writer, acknowledged, allowed, total, lease, url, *where):
    """Each process is a flusher too."""
    logging.disable()
    set_leases(lease)
    rows = open_rows(Cache(url, timeout=5), *where)
    while (number := acknowledged[writer]) < total:
        try:
            if number < allowed.value:
                rows.put(key_of(writer, number), number)
                acknowledged[writer] = number + 1
                continue
        except BackendUnavailable:
            pass
        time.sleep(0.005)
    rows.run()


def write_under_kills(directory, writes, kills, on_sqlite=False, seed=0, lease=None):
    """Return the keys whose saved value isn't the last acknowledged, and how often Redis was killed."""
    chance, each, database, redis_kills = random.Random(seed), writes // WRITERS, directory / "database", 0
    with connect(database) as db:
        db.executescript("PRAGMA journal_mode = WAL; CREATE TABLE rows (key TEXT PRIMARY KEY, value INTEGER)")
    acknowledged, allowed = processes.RawArray("q", WRITERS), processes.RawValue("q")
    with RedisServer("--appendonly", "yes", "--appendfsync", "always") as server:
        where = server.url, f"sqlite:///{directory}/journal" if on_sqlite else None, database

        def launch(writer):
            process = processes.Process(
                target=_write, args=(writer, acknowledged, allowed, each, lease, *where), daemon=True
            )
            process.start()
            return process

        writers = list(map(launch, range(WRITERS)))
        try:
            for turn in range(1, kills + 1):
                # The writers are allowed past the point of the kill, so that it finds them at work.
                step = each / kills
                allowed.value, halfway = (
                    round(turn * step),
                    WRITERS * (turn - chance.uniform(0.3, 0.9)) * step,
                )
                eventually(lambda halfway=halfway: sum(acknowledged) >= halfway, within=120)
                if turn % 3:
                    victim = chance.randrange(WRITERS)
                    writers[victim].kill(), writers[victim].join()
                    writers[victim] = launch(victim)
                else:
                    server.kill(), server.start()
                    redis_kills += 1
            eventually(lambda: min(acknowledged) == each, within=120)
        finally:
            for process in writers:
                process.kill(), process.join()
        with Cache(server.url, timeout=5) as cache, open_rows(cache, *where[1:]) as rows:
            assert rows.flush(120)
    expected = {key_of(writer, number): number for writer in range(WRITERS) for number in range(each)}
    with connect(database) as db:
        saved = dict(db.execute("SELECT * FROM rows"))
    return [key for key in expected if saved.get(key) != expected[key]], redis_kills
