"""What tracking adds to a query. `close` leaves hooks behind, so the baseline is another process."""

import time
from functools import cache, partial
from itertools import count
from statistics import median

from django.db import connection
from sqlalchemy import create_engine, select
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column

from benchmarks.database.contenders import TTL
from benchmarks.database.models import Book
from cachelayer.db.sqlalchemy import track

LOADS, QUERIES_IN_A_LOAD = 20, 3


class Base(DeclarativeBase):
    pass


class MappedBook(Base):
    __tablename__ = "database_book"

    id: Mapped[int] = mapped_column(primary_key=True)
    author_id: Mapped[int]
    title: Mapped[str]
    price: Mapped[int]


def with_django(app):
    return _one_round(app, lambda pk: Book.objects.get(pk=pk).price)


def with_sqlalchemy(app):
    def query(pk):
        with Session(engine) as session:
            return session.scalars(select(MappedBook).where(MappedBook.id == pk)).one().price

    engine = _engine(app)
    return _one_round(app, query)


@cache
def _engine(app):
    address = "{USER}@{HOST}:{PORT}/{NAME}".format_map(connection.settings_dict)
    engine = create_engine(f"postgresql+psycopg://{address}")
    if app.contender.tracks:
        track(app.cache, engine)
    return engine


_new_keys = count()


def _one_round(app, query):
    """Seconds for a query outside a loader, for one inside, and for a whole miss."""

    def run_queries(number):
        first, began = number * QUERIES_IN_A_LOAD + 1, time.perf_counter()
        for pk in range(first, first + QUERIES_IN_A_LOAD):
            query(pk)
        return (time.perf_counter() - began) / QUERIES_IN_A_LOAD

    def load(number):
        began = time.perf_counter()
        inside = app.cache.get_or_load(next(_new_keys), partial(run_queries, number), TTL)
        return inside, time.perf_counter() - began

    for number in range(LOADS):  # The process has been idle, and is slow at first.
        run_queries(number)
    outside = median(map(run_queries, range(LOADS)))
    return outside, *map(median, zip(*map(load, range(LOADS)), strict=True))
