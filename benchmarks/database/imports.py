"""What triggers add to another program's writes, on each database."""

import tempfile
import time
from contextlib import closing
from statistics import median
from uuid import uuid4

from sqlalchemy import Column, ForeignKey, Integer, MetaData, String, Table, create_engine, func, select

from benchmarks.database.contenders import TTL
from benchmarks.timing import heading, row
from cachelayer import Cache
from cachelayer.db.sqlalchemy import track
from cachelayer_conformance.races import eventually
from tests.support.mariadb import MariaDBServer

ROWS, ROUNDS, SINGLE_WRITES = 100_000, 5, 100

metadata = MetaData()
agency = Table("agency", metadata, Column("id", Integer, primary_key=True, autoincrement=False))
payment = Table(
    "payment",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("agency_id", ForeignKey(agency.c.id), index=True),
    Column("vendor", String(100)),
    Column("amount", Integer),
)


def import_rows(connection, dialect, rows):
    """In one transaction, in the driver's fastest way."""
    cursor = connection.cursor()
    if dialect.name == "postgresql":
        with cursor.copy("COPY payment FROM STDIN") as copy:
            for values in rows:
                copy.write_row(values)
    else:
        marks = ", ".join(["?" if dialect.paramstyle == "qmark" else "%s"] * len(payment.c))
        cursor.executemany(f"INSERT INTO payment VALUES ({marks})", rows)
    connection.commit()


def update_one_row(connection):
    began = time.perf_counter()
    connection.cursor().execute("UPDATE payment SET amount = amount + 1 WHERE id = 1")
    connection.commit()
    return time.perf_counter() - began


def one_round(engine, redis_url, rows, with_triggers):
    """Seconds for the import, until the cache has noticed it, and for a write of one row."""

    def count_payments():
        with engine.connect() as connection:
            return connection.scalar(select(func.count()).select_from(payment))

    metadata.drop_all(engine)
    metadata.create_all(engine)
    with engine.begin() as connection:
        connection.execute(agency.insert(), [{"id": number} for number in range(100)])
    outsider = create_engine(engine.url)
    with (
        Cache(redis_url, namespace=uuid4().hex, timeout=5) as cache,
        closing(track(cache, engine)) as tracker,
        closing(outsider.raw_connection()) as connection,
    ):
        if with_triggers:
            tracker.install_triggers()
        assert cache.get_or_load("count", count_payments, TTL) == 0
        began = time.perf_counter()
        import_rows(connection, engine.dialect, rows)
        committed = time.perf_counter()
        if with_triggers:
            eventually(lambda: cache.get_or_load("count", count_payments, TTL) == len(rows))
        noticed = time.perf_counter()
        single = median(update_one_row(connection) for _ in range(SINGLE_WRITES))
        if with_triggers:
            tracker.remove_triggers()
    outsider.dispose()
    return committed - began, noticed - committed, single


def _sum_up(imports, waits, single_writes):
    """The fastest import, because the server's own upkeep slows some of them."""
    return min(imports), max(waits), median(single_writes)


def compare(name, url, redis_url):
    engine = create_engine(url)
    rows = [(number, number % 100, f"Vendor {number % 400}", number % 9973) for number in range(ROWS)]
    rounds = [[one_round(engine, redis_url, rows, each) for each in (False, True)] for _ in range(ROUNDS)]
    engine.dispose()
    (plain, _, plain_single), (triggered, noticed, triggered_single) = (
        _sum_up(*zip(*mode, strict=True)) for mode in zip(*rounds, strict=True)
    )
    row(
        name,
        f"{plain:.2f}",
        f"{triggered:.2f} ({triggered / plain - 1:+.0%})",
        f"{noticed:.2f}",
        f"{1e6 * plain_single:,.0f}",
        f"{1e6 * triggered_single:,.0f}",
    )


def main(postgres, redis):
    heading(
        "Another program's writes",
        f"Import of {ROWS:,} rows, s",
        "With triggers, s",
        "Fresh within, s",
        "One row, µs",
        "With triggers, µs",
    )
    compare("PostgreSQL", f"postgresql+psycopg://postgres@127.0.0.1:{postgres.port}/postgres", redis.url)
    with tempfile.TemporaryDirectory() as folder:
        compare("SQLite", f"sqlite:///{folder}/payments.db", redis.url)
    with MariaDBServer() as mariadb:
        with mariadb.connect() as connection:
            connection.cursor().execute("CREATE DATABASE payments")
        compare("MariaDB", f"mysql+pymysql://root@127.0.0.1:{mariadb.port}/payments", redis.url)
