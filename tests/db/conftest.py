"""A new database for each test, on each kind of server, and the two ORMs on it."""

import sqlite3
from contextlib import closing
from itertools import count

import psycopg
import pytest

from tests.db.libraries import DjangoLibrary, SQLAlchemyLibrary
from tests.support.mariadb import MariaDBServer
from tests.support.postgres import PostgresServer

VENDORS = "postgresql", "mysql", "sqlite"
_numbers = count()


def on(*vendors):
    """For a test of some kinds of database only."""
    return pytest.mark.parametrize("vendor", [_in_its_group(vendor) for vendor in vendors], indirect=True)


def _in_its_group(vendor):
    """So that one worker starts that server, and not all of them."""
    return pytest.param(vendor, marks=pytest.mark.xdist_group(vendor) if vendor != "sqlite" else ())


class Database:
    """Its `execute` is another program: no cache knows of its connection."""

    def __init__(self, vendor, server, folder):
        self.vendor, self.server, self.name = vendor, server, f"shop{next(_numbers)}"
        if vendor == "sqlite":
            self.name = str(folder / f"{self.name}.db")
            self.execute("PRAGMA journal_mode = WAL")
            return
        name, self.name = self.name, "postgres" if vendor == "postgresql" else None
        self.execute(f"CREATE DATABASE {name}")
        self.name = name

    def connect(self, user=None):
        if self.vendor == "sqlite":
            connection = sqlite3.connect(self.name, isolation_level=None, check_same_thread=False)
            connection.executescript("PRAGMA foreign_keys = ON; PRAGMA synchronous = OFF")
            return connection
        if self.vendor == "mysql":
            return self.server.connect(self.name, user=user or "root")
        place = {"host": "127.0.0.1", "port": self.server.port, "dbname": self.name}
        return psycopg.connect(**place, user=user or "postgres", autocommit=True)

    def execute(self, *statements, user=None):
        with closing(self.connect(user)) as connection:
            cursor = connection.cursor()
            for statement in statements:
                cursor.execute(statement)
            return [tuple(row) for row in cursor.fetchall()] if cursor.description else None

    def url(self, is_async=False, user=None):
        if self.vendor == "sqlite":
            return f"sqlite{'+aiosqlite' * is_async}:///{self.name}"
        drivers = {"postgresql": ("psycopg", "asyncpg", "postgres"), "mysql": ("pymysql", "aiomysql", "root")}
        driver, user = drivers[self.vendor][is_async], user or drivers[self.vendor][2]
        return f"{self.vendor}+{driver}://{user}@127.0.0.1:{self.server.port}/{self.name}"

    def django_settings(self):
        if self.vendor == "sqlite":
            options = {"init_command": "PRAGMA synchronous = OFF"}
            return {"ENGINE": "django.db.backends.sqlite3", "NAME": self.name, "OPTIONS": options}
        user = "root" if self.vendor == "mysql" else "postgres"
        place = {"NAME": self.name, "HOST": "127.0.0.1", "PORT": self.server.port, "USER": user}
        return {"ENGINE": f"django.db.backends.{self.vendor}", **place}

    @property
    def outbox(self):
        return "cachelayer1.outbox" if self.vendor == "postgresql" else "cachelayer1_outbox"


@pytest.fixture(scope="session")
def postgresql_server():
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def mysql_server():
    with MariaDBServer() as server:
        yield server


@pytest.fixture(params=list(map(_in_its_group, VENDORS)))
def vendor(request):
    return request.param


@pytest.fixture
def new_database(vendor, request, tmp_path):
    server = None if vendor == "sqlite" else request.getfixturevalue(f"{vendor}_server")
    return lambda: Database(vendor, server, tmp_path)


@pytest.fixture
def database(new_database):
    return new_database()


@pytest.fixture
def cache(open_cache, shared_redis):
    return open_cache(shared_redis.url)


@pytest.fixture(params=[DjangoLibrary, SQLAlchemyLibrary], ids=["django", "sqlalchemy"])
def orm(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["by-table", "triggers"])
def has_triggers(request):
    return request.param


@pytest.fixture
def library(orm, database, cache, cleanup):
    """An app on a database with some books. It isn't tracked yet."""
    return cleanup.enter_context(orm(database, cache))


@pytest.fixture
def tracked(library, has_triggers):
    library.track(has_triggers)
    return library


@pytest.fixture
def with_triggers(library):
    library.track(True)
    return library
