"""The SQLite journal acknowledges only what a flusher can save."""

import errno
import fcntl
import sys

import pytest

from cachelayer import ConfigError, WriteBehind
from cachelayer_conformance.races import PATIENCE, Gate, start


@pytest.fixture
def behind(open_cache, tmp_path, cleanup):
    def behind(save_many):
        cache, journal = open_cache("memory://"), f"sqlite:///{tmp_path}/journal"
        rows = WriteBehind(cache, "rows", load={}.get, save_many=save_many, ttl=60, journal=journal)
        return cleanup.enter_context(rows)

    return behind


def test_writes_are_saved_by_one_flusher_at_a_time(behind, monkeypatch):
    monkeypatch.setitem(sys.modules, "fcntl", None)
    gate, saved = Gate(), []
    first = behind(lambda values: (gate.block(), saved.append(("first", values))))
    first.put("a", 1)
    flushed = start(first.flush)
    gate.wait()
    second = behind(lambda values: saved.append(("second", values)))
    with pytest.raises(TimeoutError):
        second.flush(0.1)
    gate.open()
    assert flushed.result(PATIENCE)
    first.close()
    second.put("b", 2)
    assert second.flush()
    assert saved == [("first", {"a": 1}), ("second", {"b": 2})]


def test_a_file_system_without_locks_is_refused(behind, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(ConfigError, match="No locks available"):
        behind(print)
