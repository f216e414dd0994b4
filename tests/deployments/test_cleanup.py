"""Background work releases what the end of a request would."""

import threading
from pathlib import Path

from flask import Flask, g

from cachelayer_conformance.races import PATIENCE, eventually
from tests.support.postgres import PostgresServer


def test_every_connection_returns_to_djangos_pool(run_program):
    with PostgresServer() as postgres:
        run_program(Path(__file__).with_name("django_pool.py").read_text(), postgres.port)


def test_no_framework_is_imported_for_it(run_program):
    run_program("""if True:
        import sys, cachelayer
        cache = cachelayer.Cache("memory://")
        with cachelayer.WriteBehind(cache, "rows", load=id, save_many=id, ttl=60, accept_loss=True) as rows:
            rows.put("key", 1)
        assert not {"asgiref", "django", "flask", "gevent"} & set(sys.modules)""")


def test_a_refresh_has_a_flask_teardown_of_its_own(open_cache, clock):
    app, closed, may_load = Flask("site"), [], threading.Event()
    app.teardown_appcontext(lambda _: closed.append((g.pop("db", None), g.get("tenant"))))

    @open_cache("memory://", clock=clock).cached(10, stale_while_revalidate=60)
    def read():
        assert may_load.wait(PATIENCE)
        if "db" not in g:
            g.db = f"connection at {clock.now:.0f}"
        return g.tenant, g.db

    def request():
        with app.app_context():
            g.tenant = "north"
            return read()

    may_load.set()
    assert request() == ("north", "connection at 1000")
    may_load.clear()
    clock.now += 11
    assert request() == ("north", "connection at 1000")
    may_load.set()
    eventually(lambda: len(closed) == 3)
    assert closed == [("connection at 1000", "north"), (None, "north"), ("connection at 1011", None)]
    assert request() == ("north", "connection at 1011")
