"""The triggers and the outbox."""

import json
import subprocess
import sys
from contextlib import closing, nullcontext

import pytest

from cachelayer.admin.cli import main
from cachelayer.db import outbox, poller
from cachelayer.db.database import Database
from cachelayer.db.link import Link
from cachelayer_conformance.races import PATIENCE, eventually, start
from tests.db.conftest import on
from tests.db.libraries import SQLAlchemyLibrary

TITLE, RENAME = "SELECT title FROM book WHERE id = %s", "UPDATE book SET title = 'Waves' WHERE id = 1"
NEW = [("Waves",)]
one_orm = pytest.mark.parametrize("orm", [SQLAlchemyLibrary], ids=["sqlalchemy"])


def waiting(database):
    return database.execute(f"SELECT count(*) FROM {database.outbox}")[0][0]


@pytest.fixture
def no_polls(monkeypatch):
    monkeypatch.setattr(Database, "poll", lambda *_: False)


def test_installing_is_safe_to_repeat_and_can_be_undone(with_triggers, database):
    title = with_triggers.query(TITLE)
    title(1), title(2)
    with_triggers.tracker.install_triggers()
    with_triggers.sql(RENAME)
    assert title(1) == NEW and title.is_hit(2) and waiting(database) == 0
    for _ in range(2):
        with_triggers.tracker.remove_triggers()
    title(2)
    with_triggers.sql("UPDATE book SET title = 'Kelp' WHERE id = 2")
    assert title(2) == [("Kelp",)]
    database.execute(RENAME)
    with pytest.raises(Exception, match="outbox"):
        waiting(database)


@one_orm
def test_the_sql_can_be_run_by_hand_and_is_noticed(library, database, monkeypatch):
    monkeypatch.setattr(poller, "UPKEEP_EVERY", 0.05)
    statements, title = library.track().trigger_sql(), library.query(TITLE)
    title(1)
    database.execute(*statements, *statements, RENAME)
    eventually(lambda: title(1) == NEW and not waiting(database))
    assert library.cache._engine.status()["databases"][0]["without_triggers"] == []


@one_orm
@pytest.mark.parametrize("is_private", [False, True])
def test_two_caches_both_hear(
    with_triggers, database, open_cache, shared_redis, namespace, cleanup, is_private
):
    other = open_cache("memory://" if is_private else shared_redis.url, namespace=namespace + "2")
    second = cleanup.enter_context(SQLAlchemyLibrary(database, other, creates=False))
    second.track()
    titles = [each.query(TITLE) for each in (with_triggers, second)]
    for number, write in enumerate([database.execute, with_triggers.sql, second.sql]):
        assert titles[0](1) == titles[1](1)
        write(f"UPDATE book SET title = '{number}' WHERE id = 1")
        eventually(lambda number=number: titles[0](1) == titles[1](1) == [(str(number),)])
    eventually(lambda: not waiting(database))


@one_orm
def test_the_rows_of_a_cache_that_has_gone_are_removed(with_triggers, database):
    with with_triggers.cache._engine.databases[0].paused():  # A new poller begins with its upkeep.
        database.execute(f"INSERT INTO {database.outbox.replace('outbox', 'caches')} VALUES ('gone', 1)")
        with_triggers.sql(RENAME)
        assert waiting(database) == 1
    eventually(lambda: not waiting(database))


@one_orm
def test_a_crash_between_commit_and_invalidation(with_triggers, database, shared_redis, namespace):
    title = with_triggers.query(TITLE)
    title(1)
    program = f"""
import os, sqlalchemy, cachelayer, cachelayer.db.sqlalchemy, cachelayer.db.database
engine = sqlalchemy.create_engine({database.url()!r})
cachelayer.db.sqlalchemy.track(cachelayer.Cache({shared_redis.url!r}, namespace={namespace!r}), engine)
cachelayer.db.database.Database.deliver = lambda *_, **__: os._exit(9)
with engine.begin() as connection:
    connection.exec_driver_sql({RENAME!r})
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 9
    eventually(lambda: title(1) == NEW)


@one_orm
def test_a_process_that_only_gets_hits_drains_before_its_first(
    with_triggers, database, open_cache, shared_redis, cleanup
):
    def app(library):
        return library.cache.get_or_load("title", lambda: library.sql(TITLE, 1), 600)

    app(with_triggers)
    with_triggers.tracker.close()
    database.execute(RENAME)
    restarted = cleanup.enter_context(
        SQLAlchemyLibrary(database, open_cache(shared_redis.url), creates=False)
    )
    restarted.track()
    assert app(restarted) == NEW


@one_orm
def test_rows_that_another_process_delivered_are_dropped_here_too(
    with_triggers, database, open_cache, shared_redis, monkeypatch, cleanup
):
    other = cleanup.enter_context(SQLAlchemyLibrary(database, open_cache(shared_redis.url), creates=False))
    other.track()
    title, read, steps = with_triggers.query(TITLE), outbox.Outbox.read, [1]
    title(1), other.sql("SELECT 1")
    for each in (with_triggers, other):
        each.cache._engine.databases[0].paused().__enter__()
    monkeypatch.setattr(with_triggers.cache._engine.shared.listener, "_apply", lambda changes: None)

    def read_late(*arguments):
        if steps and steps.pop():
            other.sql("UPDATE book SET pages = 5 WHERE id = 2")  # It takes both writes' rows.
            database.execute("UPDATE book SET pages = 5 WHERE id = 3")
        return read(*arguments)

    monkeypatch.setattr(outbox.Outbox, "read", read_late)
    with_triggers.sql(RENAME)
    assert title(1) == NEW


@one_orm
@on("postgresql", "mysql")
def test_no_writer_waits_for_another(with_triggers, database):
    with closing(database.connect()) as slow:
        cursor = slow.cursor()
        for statement in ("BEGIN", "UPDATE book SET pages = 1 WHERE id = 2", "UPDATE shelf SET label = 'x'"):
            cursor.execute(statement)
        for _ in range(3):
            start(with_triggers.sql, "UPDATE book SET pages = pages + 1 WHERE id = 1").result(PATIENCE)
        assert waiting(database) == 0


@one_orm
@on("postgresql", "mysql")
def test_a_role_with_rights_to_one_table(library, database, vendor, open_cache, shared_redis, cleanup):
    role = f"importer_{database.name}"
    who = role if vendor == "postgresql" else f"{role}@'127.0.0.1'"
    database.execute(f"CREATE USER {who}", f"GRANT SELECT, UPDATE ON book TO {who}")
    library.track(True)
    title = library.query(TITLE)
    title(1)
    database.execute(RENAME, user=role)
    eventually(lambda: title(1) == NEW)
    limited = cleanup.enter_context(SQLAlchemyLibrary(database, open_cache(shared_redis.url), False, role))
    limited.track()
    own = limited.query(TITLE)
    own(2)
    limited.sql("UPDATE book SET title = 'Kelp' WHERE id = 2")
    assert own(2) == [("Kelp",)]
    assert limited.cache._engine.status()["databases"][0]["can_drain"] == (vendor == "postgresql")


@one_orm
def test_writes_go_on_after_a_key_column_or_the_table_is_renamed(with_triggers, database):
    name = with_triggers.query("SELECT label FROM shelf WHERE id = 1")
    name()
    database.execute("ALTER TABLE shelf RENAME COLUMN id TO number", "UPDATE shelf SET label = 'x'")
    database.execute("ALTER TABLE shelf RENAME COLUMN number TO id")
    eventually(lambda: name() == [("x",)])
    database.execute("ALTER TABLE shelf RENAME TO rack")
    rack = with_triggers.query("SELECT label FROM rack WHERE id = 1")
    rack()
    database.execute("UPDATE rack SET label = 'y'")
    eventually(lambda: rack() == [("y",)])


@one_orm
@on("sqlite")
def test_a_table_that_loses_its_triggers_falls_back_at_once(with_triggers, database):
    title = with_triggers.query(TITLE)
    title(1)
    triggers = database.execute("SELECT name FROM sqlite_master WHERE type = 'trigger' AND tbl_name = 'book'")
    database.execute(*(f"DROP TRIGGER {name}" for (name,) in triggers))
    with_triggers.sql(RENAME)
    assert title(1) == NEW


@one_orm
def test_an_import_of_many_rows(with_triggers, database):
    count, name = (
        with_triggers.query("SELECT title FROM book WHERE id = 7000"),
        with_triggers.query("SELECT name FROM author"),
    )
    count(), name()
    rows = ", ".join(f"({number}, 'x', 1)" for number in range(10, 7001))
    database.execute(f"INSERT INTO book (id, title, pages) VALUES {rows}")
    eventually(lambda: count() == [("x",)] and not waiting(database))
    assert name.is_hit()


@one_orm
@on("postgresql")
def test_text_keys_stay_out_of_the_outbox_and_the_names(library, database, no_polls):
    library.track(True)
    found = library.query("SELECT id FROM author WHERE name = %s")
    found("hunter2")
    database.execute("SET session_replication_role = replica", "INSERT INTO author VALUES (4, 'hunter2')")
    (depends_on,) = found.cached.explain("hunter2").depends_on
    rows = repr(database.execute(f"SELECT * FROM {database.outbox}"))
    assert "hunter2" not in rows + depends_on and depends_on.rpartition(" ")[2] in rows


@one_orm
@on("sqlite")
def test_what_operators_see(with_triggers, database, shared_redis, namespace, capsys, tmp_path, monkeypatch):
    def command(*arguments):
        main([*arguments, "--json", "--url", shared_redis.url, "--namespace", namespace])
        return json.loads(capsys.readouterr().out)

    def findings(*arguments):
        return {
            (each["level"], each["text"])
            for each in command("doctor", *arguments)["findings"]
            if each["check"] == "database"
        }

    name = database.name.rpartition("/")[2]
    both = with_triggers.query("SELECT title, label FROM book, shelf WHERE book.id = %s")
    assert both.cached.explain(1).depends_on is None
    both(1)
    explained = both.cached.explain(1)
    assert explained.depends_on == (f"{name}.book where id=1", f"{name}.shelf")
    assert command("inspect", explained.key)["entries"][0]["depends_on"] == list(explained.depends_on)
    with with_triggers.cache._engine.databases[0].paused():  # Or both might deliver one row.
        for _ in range(5):
            with_triggers.sql(RENAME)
    assert command("stats")["tables"][0] == {"name": f"{name}.book", "invalidations": 5}
    assert findings() == {("ok", f"every table of {name} has triggers")}

    with_triggers.tracker.close()
    database.execute("CREATE TABLE later (id int)", RENAME, f"UPDATE {database.outbox} SET written_at = 1")
    (tmp_path / "doctors_app.py").write_text(
        "import sqlalchemy, cachelayer, cachelayer.db.sqlalchemy\n"
        f"cache = cachelayer.Cache({shared_redis.url!r}, namespace={namespace!r})\n"
        f"cachelayer.db.sqlalchemy.track(cache, sqlalchemy.create_engine({database.url()!r}))\n"
    )
    program = [sys.executable, "-m", "cachelayer", "doctor", "--app", "doctors_app:cache"]
    done = subprocess.run(program, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and waiting(database) == 1
    assert "without current triggers: later" in done.stdout and "nobody drains" in done.stdout


@on("sqlite")
def test_the_poller_leaves_new_rows_to_their_writer(with_triggers, database, cleanup):
    [followed], link = with_triggers.tracker._databases, Link(database.connect())
    cleanup.callback(link.close)
    followed.close()
    followed.poll(link)
    database.execute("UPDATE shelf SET label = 'x'")  # As if its writer were about to drain it.
    with with_triggers.transaction():
        with_triggers.sql("SELECT * FROM book")
        followed.poll(link)
        with_triggers.sql("UPDATE book SET pages = 1")  # It fails if anybody has written since the read.
    database.execute("UPDATE shelf SET label = 'y'")
    followed.poll(link), followed.poll(link)
    assert database.execute(f"SELECT * FROM {database.outbox}") == []


@on("postgresql")
@pytest.mark.parametrize("in_transaction", [False, True])
def test_draining_doesnt_fail_a_serializable_transaction(library, database, cleanup, in_transaction):
    database.execute(f"ALTER DATABASE {database.name} SET default_transaction_isolation = serializable")
    library.track(True)._databases[0].close()  # Only the writer drains.
    library.sql("UPDATE shelf SET label = 'x'")
    other = cleanup.enter_context(database.connect())
    with other.transaction():  # It can come before our write, unless the drain has to come before it.
        other.execute("SELECT * FROM shelf")
        with library.transaction() if in_transaction else nullcontext():
            library.sql("UPDATE shelf SET label = 'y'")
        other.execute("UPDATE book SET pages = 1")
    assert library.sql("SHOW transaction_isolation") == [("serializable",)]
    assert database.execute(f"SELECT table_name FROM {database.outbox}") == [("book",)]
