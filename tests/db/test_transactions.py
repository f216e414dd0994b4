"""Nothing uncommitted or outdated is stored, and a transaction sees its own writes."""

from contextlib import closing, suppress

import pytest

from cachelayer import BackendUnavailable
from cachelayer.db.django.connections import _TransactionsOf, add_follower, remove_follower
from cachelayer_conformance.races import Clock, Gate, caught_up, eventually, joiners, start
from tests.db.conftest import on
from tests.db.libraries import Counted, DjangoLibrary, SQLAlchemyLibrary

TITLE, RENAME = "SELECT title FROM book WHERE id = 1", "UPDATE book SET title = 'Waves' WHERE id = 1"
OLD, NEW = [("Tides",)], [("Waves",)]


class Undo(Exception):
    pass


def test_a_transaction_sees_its_own_writes_and_nobody_else_does(tracked):
    title, names = tracked.query(TITLE), tracked.query("SELECT name FROM author")
    title(), names()
    with tracked.transaction():
        assert title.is_hit()
        tracked.sql(RENAME)
        assert title() == NEW and names.is_hit()
        assert tracked.elsewhere(title.is_hit) and tracked.elsewhere(title) == OLD
        assert title() == NEW
    assert title() == NEW and title.is_hit()


@pytest.mark.parametrize("local_entries", [0, 100])
def test_a_read_before_a_rollback_is_not_stored(library, open_cache, shared_redis, local_entries):
    cache = open_cache(shared_redis.url, local_entries=local_entries)
    library.track(cache=cache)
    title = library.query(TITLE, cache)
    outer = Counted(cache, lambda: title())
    with suppress(Undo), library.transaction():
        library.sql(RENAME)
        assert outer() == NEW
        raise Undo
    assert (outer(), title()) == (OLD, OLD)
    with library.transaction():
        library.sql(RENAME)
        assert (outer(), title()) == (NEW, NEW)


def test_a_savepoint_that_is_rolled_back(tracked):
    title, name = tracked.query(TITLE), tracked.query("SELECT name FROM author WHERE id = 1")
    name()
    with tracked.transaction():
        tracked.sql("UPDATE author SET name = 'Al' WHERE id = 1")
        with suppress(Undo), tracked.transaction():
            tracked.sql(RENAME)
            assert title() == NEW
            raise Undo
        assert title() == OLD
    assert (title(), name()) == (OLD, [("Al",)])


def test_a_caller_who_waited_doesnt_get_uncommitted_rows(tracked):
    gate = Gate()

    def read():
        found = tracked.sql(TITLE)
        if found == NEW:
            gate.block()
        return found

    def write_and_read():
        with suppress(Undo), tracked.transaction():
            tracked.sql(RENAME)
            found = title()
            raise Undo
        return found

    title = Counted(tracked.cache, read)
    writer = start(tracked.elsewhere, write_and_read)
    gate.wait()
    reader = start(tracked.elsewhere, title)
    eventually(lambda: joiners(tracked.cache))
    gate.open()
    assert (writer.result(), reader.result()) == (NEW, OLD)


def test_a_loader_that_commits_its_own_transaction_is_stored(tracked):
    def log_and_read():
        with tracked.transaction():
            tracked.sql("UPDATE shelf SET label = 'read'")
            return tracked.sql(TITLE)

    title = Counted(tracked.cache, log_and_read)
    assert title() == OLD and title.is_hit()


def test_an_old_snapshot_is_not_stored_but_a_current_one_is(tracked):
    title, name = tracked.query(TITLE), tracked.query("SELECT name FROM author WHERE id = 1")
    outer = Counted(tracked.cache, lambda: title())
    with tracked.transaction(repeatable=True):
        tracked.sql("SELECT count(*) FROM shelf")
        tracked.elsewhere(tracked.sql, RENAME)
        assert outer() == OLD
        assert name() and name.is_hit()
    assert (outer(), title()) == (NEW, NEW)


@on("sqlite")
def test_an_old_snapshot_and_a_write_through_another_cache(orm, database, open_cache, url, cleanup):
    reader = cleanup.enter_context(orm(database, open_cache(url)))
    writer = cleanup.enter_context(orm(database, open_cache(url), creates=False))
    reader.track(), writer.track()
    title = reader.query(TITLE)
    with reader.transaction(repeatable=True):
        reader.sql("SELECT count(*) FROM shelf")
        writer.sql(RENAME)
        assert title() == OLD
    assert title() == NEW


@on("postgresql")
def test_read_committed_has_no_old_snapshot(tracked):
    title = tracked.query(TITLE)
    with tracked.transaction():
        tracked.sql("SELECT 1")
        tracked.elsewhere(tracked.sql, RENAME)
        assert title() == NEW and title.is_hit()


@pytest.fixture
def uncommitted_rename(library, database):
    with closing(database.connect()) as other:
        other.begin()
        other.cursor().execute(RENAME)
        yield


@on("mysql")
@pytest.mark.parametrize(
    "lower",
    [
        ("SET SESSION TRANSACTION ISOLATION LEVEL READ UNCOMMITTED",),
        ("SET SESSION tx_isolation = %s", "READ-UNCOMMITTED"),
    ],
)
def test_a_dirty_read_is_not_stored(library, uncommitted_rename, lower):
    library.track()
    title, names = library.query(TITLE), library.query("SELECT name FROM author")
    assert names() and names.is_hit()
    library.sql(*lower)
    assert title() == NEW
    library.sql("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
    assert title() == OLD and title.is_hit()


@on("mysql")
def test_a_dirty_read_in_one_transaction_is_not_stored(library, uncommitted_rename):
    library.track()
    title = library.query(TITLE)
    with library.transaction():
        library.sql("SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")
        assert title() == NEW
    assert title() == OLD and title.is_hit()


@on("mysql")
@pytest.mark.parametrize("orm", [SQLAlchemyLibrary])
def test_a_dirty_read_by_sqlalchemys_option_is_not_stored(library, uncommitted_rename):
    library.track()
    title, names, usual = library.query(TITLE), library.query("SELECT name FROM author"), library.engine
    assert names() and names.is_hit()
    library.engine = usual.execution_options(isolation_level="READ UNCOMMITTED")
    assert title() == NEW
    library.engine = usual
    assert title() == OLD and title.is_hit()


@pytest.fixture(params=["tracked", "django_cache"])
def by_hand(request, database, cache, cleanup):
    """The app invalidates by hand: a tracker ignores every table, or there is only Django's backend."""
    library = cleanup.enter_context(DjangoLibrary(database, cache))
    if request.param == "tracked":
        library.track(ignore=["*"])
    else:
        add_follower(follower := _TransactionsOf(cache._engine))
        cleanup.callback(remove_follower, follower)
    return library


def test_by_hand_a_rollback(by_hand):
    title = by_hand.query(TITLE)
    with suppress(Undo), by_hand.transaction():
        by_hand.sql(RENAME)
        assert title() == NEW
        raise Undo
    assert title() == OLD and title.is_hit()


def test_by_hand_an_old_snapshot(by_hand):
    title = by_hand.query(TITLE, tags=["book"])
    with by_hand.transaction(repeatable=True):
        by_hand.sql("SELECT count(*) FROM shelf")
        by_hand.elsewhere(by_hand.sql, RENAME)
        by_hand.elsewhere(by_hand.cache.invalidate_tags, "book")
        assert title() == OLD
    assert title() == NEW


@pytest.mark.parametrize("is_first", [False, True])
def test_by_hand_an_invalidation_before_the_commit(by_hand, is_first):
    title = by_hand.query(TITLE)
    with by_hand.transaction():
        for step in [lambda: by_hand.sql(RENAME), title.cached.invalidate][:: -1 if is_first else 1]:
            step()
        assert by_hand.elsewhere(title) == OLD
        assert title() == NEW
    assert title() == NEW


def test_an_invalidation_is_sent_again_but_not_over_a_later_set(tracked):
    cache = tracked.cache
    with tracked.transaction():
        cache.delete_many(["a", "b"])
        tracked.elsewhere(cache.set, "a", "old", 60)
        cache.set("b", "new", 60)
    assert cache.get_many(["a", "b"]) == {"b": "new"}


def test_a_refresh_inside_a_transaction_drops_the_old_value(by_hand):
    title = by_hand.query(TITLE)
    title()
    with by_hand.transaction():
        by_hand.sql(RENAME)
        assert title.cached.refresh() == NEW
        assert by_hand.elsewhere(title) == OLD
    assert title() == NEW


@pytest.mark.parametrize("orm", [DjangoLibrary])
@pytest.mark.parametrize(("end", "expected"), [("COMMIT", NEW), ("ROLLBACK", OLD)])
def test_a_transaction_in_plain_sql(tracked, end, expected):
    title = tracked.query(TITLE)
    tracked.sql("BEGIN")
    tracked.sql(RENAME)
    assert (title(), tracked.elsewhere(title)) == (NEW, OLD)
    tracked.sql(end)
    assert title() == expected


def test_a_commit_succeeds_while_the_server_is_away(library, open_cache, proxy, server, has_triggers):
    cache, other = open_cache(f"redis://127.0.0.1:{proxy.port}", timeout=0.2), open_cache(server.url)
    library.track(has_triggers, cache)
    title = library.query(TITLE, cache)
    assert title() == OLD
    proxy.drops_everything = True
    with library.transaction():
        library.sql(RENAME)
        with pytest.raises(BackendUnavailable):
            cache.invalidate_tags("book", wait=True)
    assert library.database.execute(TITLE) == title() == NEW
    proxy.drops_everything = False
    eventually(lambda: not cache._engine.shared.health.down and not cache._engine.shared.health.undelivered)
    caught_up(cache, other)
    assert title() == NEW


@on("sqlite")
def test_a_result_from_a_replica_waits_out_the_lag(library, orm, new_database, open_cache, cleanup):
    clock = Clock()
    cache = open_cache("memory://", clock=clock)
    library.track(cache=cache, replica_lag="2s")
    behind = [OLD]
    title = Counted(cache, lambda: (library.sql(TITLE), behind[0])[1])
    names = library.query("SELECT name FROM author", cache)
    library.sql(RENAME)
    clock.now += 1.9
    assert title() == OLD and not title.is_hit()
    assert names() and names.is_hit()
    behind[0] = NEW
    clock.now += 0.3
    assert title() == NEW and title.is_hit()


def test_with_wait_a_commit_returns_once_other_processes_have_heard(
    library, has_triggers, open_cache, shared_redis, monkeypatch
):
    library.track(has_triggers, wait=True)
    other = open_cache(shared_redis.url, max_staleness=60)
    library.cache.get_or_load("title", lambda: library.sql(TITLE), 600)
    assert other.get("title") == OLD
    listener, gate = other._engine.shared.listener, Gate()
    apply = listener._apply
    monkeypatch.setattr(listener, "_apply", lambda changes: (gate.block(), apply(changes))[1])
    commit = start(library.elsewhere, library.sql, RENAME)
    eventually(lambda: library.cache.get("title") is None)
    assert not commit.done()
    gate.open()
    commit.result()
    assert other.get("title") is None
