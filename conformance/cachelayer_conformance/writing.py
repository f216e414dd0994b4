"""`WriteThrough`, and what `WriteBehind` needs of the cache."""

import pytest

from cachelayer import WriteBehind, WriteThrough
from cachelayer_conformance.faces import table
from cachelayer_conformance.races import PATIENCE, Gate, eventually, results, start


class Database(dict):
    def __init__(self):
        self.loads, self.before_commit, self.after_commit = 0, [], []

    def load(self, key):
        self.loads += 1
        return self.get(key)

    def save(self, key, value):
        self.before_commit and self.before_commit.pop()()
        self[key] = value
        self.after_commit and self.after_commit.pop()()

    def through(self, cache):
        return table(WriteThrough, cache, "rows", load=self.load, save=self.save, delete=self.pop, ttl=60)


def test_a_write_goes_to_the_database_and_then_to_the_cache(connect, url):
    db = Database()
    here, there = db.through(connect(url)), db.through(connect(url, local_entries=0))
    value = ["first"]
    assert here.put(1, value)
    value.append("changed")
    assert (here.get(1), there.get(1), db.loads) == (["first"], ["first"], 0)
    assert here.delete(1)
    assert (here.get(1), there.get(1), db, db.loads) == (None, None, {}, 1)


@pytest.mark.parametrize("committed", [False, True])
def test_after_a_failed_save_the_cache_agrees_with_the_database(cache, committed):
    rows = (db := Database()).through(cache)
    rows.put(1, "old")
    (db.after_commit if committed else db.before_commit).append(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        rows.put(1, "new")
    assert rows.get(1) == db[1] == ("new" if committed else "old")


def test_nothing_is_cached_while_a_writer_could_still_be_killed(cache, connect, url):
    db, before, after = Database(), Gate(), Gate()
    writer, reader = db.through(cache), db.through(connect(url, local_entries=0))
    writer.put(1, "old")
    db.before_commit, db.after_commit = [before.block], [after.block]
    write = start(writer.put, 1, "new")
    before.wait()
    cache.clear()
    assert reader.get(1) == writer.get(1) == "old"
    before.open()
    after.wait()
    assert reader.get(1) == writer.get(1) == "new"
    after.open()
    assert results([write]) == [True]


def test_a_slow_writer_does_not_leave_its_value_over_a_later_one(cache, other):
    db, gate = Database(), Gate()
    here, there = db.through(cache), db.through(other)
    db.after_commit = [gate.block]
    first = start(here.put, 1, "first")
    gate.wait()
    second = start(there.put, 1, "second")
    gate.open()
    results([first, second])
    assert there.get(1) == db[1] == "second"
    eventually(lambda: here.get(1) == "second")


def test_reads_see_pending_writes_and_deletes_even_after_a_clear(connect, url, tmp_path, cleanup):
    db, cache = {1: "old", 2: "old"}, connect(url)
    hooks = {"load": db.get, "save_many": db.update, "delete_many": lambda keys: [*map(db.pop, keys)]}
    here, there = (
        table(WriteBehind, each, "rows", **hooks, ttl=60, journal=f"sqlite:///{tmp_path}/j", max_delay="1h")
        for each in (cache, connect(url, local_entries=0))
    )
    cleanup.callback(here.close, PATIENCE)
    cleanup.callback(there.close, PATIENCE)
    assert here.get(1) == there.get(2) == "old"
    assert here.put(1, "new") and here.delete(2)
    for _ in range(2):
        assert [rows.get(key) for rows in (here, there) for key in (1, 2)] == ["new", None] * 2
        cache.clear()
    assert db == {1: "old", 2: "old"}
    assert there.flush()
    assert (db, here.get(1), here.get(2)) == ({1: "new"}, "new", None)
