"""Following the database, beside django-cacheops and django-cachalot, on PostgreSQL and Redis."""

from contextlib import ExitStack

from benchmarks.database import imports, reports
from benchmarks.database.contenders import CONTENDERS, Process
from tests.support.postgres import PostgresServer


def main(server):
    with PostgresServer() as postgres:
        with ExitStack() as stack:
            processes = {
                contender: stack.enter_context(Process(contender, number, postgres.port, server.port))
                for number, contender in enumerate(CONTENDERS, 1)
            }
            reports.freshness(processes)
            reports.hits(processes)
            reports.writes(processes)
            reports.queries(processes)  # Last, because it adds a tracker for SQLAlchemy.
        imports.main(postgres, server)
