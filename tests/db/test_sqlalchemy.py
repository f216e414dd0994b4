"""What is particular to SQLAlchemy: sessions, async engines, SQLModel and Alembic."""

import asyncio
import contextvars

import pytest
import sqlmodel
from alembic.migration import MigrationContext
from alembic.operations import Operations
from sqlalchemy import (
    Column,
    ForeignKey,
    Integer,
    MetaData,
    Table,
    create_engine,
    delete,
    func,
    insert,
    select,
    update,
)
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import (
    DeclarativeBase,
    Mapped,
    Session,
    joinedload,
    mapped_column,
    relationship,
    selectinload,
)

from cachelayer import ConfigError
from cachelayer.db.sqlalchemy import include_name, track
from cachelayer_conformance.races import PATIENCE
from tests.db.conftest import on
from tests.db.libraries import Counted, SQLAlchemyLibrary, create_tables


class Base(DeclarativeBase):
    def __cache_key__(self):
        return self.id


class Author(Base):
    __tablename__ = "author"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str]
    books: Mapped[list["Book"]] = relationship(
        back_populates="author", order_by="Book.id", passive_deletes="all"
    )


class Book(Base):
    __tablename__ = "book"
    id: Mapped[int] = mapped_column(primary_key=True)
    title: Mapped[str]
    pages: Mapped[int] = mapped_column(default=1)
    author_id: Mapped[int | None] = mapped_column(ForeignKey("author.id"))
    author: Mapped[Author | None] = relationship(back_populates="books")


class Novel(Book):
    __tablename__ = "novel"
    id: Mapped[int] = mapped_column(ForeignKey("book.id"), primary_key=True)
    plot: Mapped[str]


class Shelf(Base):
    __tablename__ = "shelf"
    id: Mapped[int] = mapped_column(primary_key=True)
    books: Mapped[list[Book]] = relationship(secondary="shelf_books", order_by=Book.id)


Table(
    "shelf_books",
    Base.metadata,
    Column("shelf_id", ForeignKey("shelf.id")),
    Column("book_id", ForeignKey("book.id")),
)


class Writer(sqlmodel.SQLModel, table=True):
    __tablename__ = "author"
    id: int = sqlmodel.Field(primary_key=True)
    name: str


@pytest.fixture
def orm():
    return SQLAlchemyLibrary


def with_session(cache, read):
    """As apps pass one: it is no part of the key."""
    return Counted(cache, read, key=lambda args: args[1:])


READS = [
    lambda db: [
        (b.title, b.author and b.author.name) for b in db.scalars(select(Book).where(Book.id.in_([1, 4])))
    ],
    lambda db: (book := db.get(Book, 3, options=[joinedload(Book.author)])) and book.author.name,
    lambda db: [
        [b.pages for b in a.books]
        for a in db.scalars(select(Author).options(selectinload(Author.books)).order_by("id"))
    ],
    lambda db: [b.title for b in db.get(Shelf, 1).books],
    lambda db: (db.get(Novel, 2).title, db.get(Novel, 2).plot),
    lambda db: int(db.scalar(select(func.sum(Book.__table__.c.pages)))),
    lambda db: (writer := db.get(Writer, 2)) and writer.name,
]
WRITES = [
    lambda db: setattr(db.get(Book, 1), "title", "Waves"),
    lambda db: db.add_all([Book(title="Kelp", author_id=2), Book(title="Fog")]),
    lambda db: db.execute(update(Book).where(Book.author_id == 1).values(pages=Book.pages + 1)),
    lambda db: db.execute(update(Book), [{"id": 1, "author_id": 2}, {"id": 4, "author_id": 1}]),
    lambda db: db.execute(insert(Book.__table__), [{"title": "A"}, {"title": "B"}]),
    lambda db: (shelf := db.get(Shelf, 1), shelf.books.append(db.get(Book, 3))),
    lambda db: setattr(db.get(Novel, 2), "plot", "sand"),
    lambda db: setattr(db.get(Writer, 2), "name", "Di"),
    lambda db: db.execute(delete(Author).where(Author.id == 2)),
]


@pytest.mark.parametrize("level", [None, "AUTOCOMMIT"])
def test_the_orm_core_and_sqlmodel(tracked, level):
    engine = tracked.engine.execution_options(isolation_level=level) if level else tracked.engine

    def in_session(read):
        with Session(engine) as db:
            return read(db)

    reads = [Counted(tracked.cache, lambda read=read: in_session(read)) for read in READS]
    for write in WRITES:
        before = [read() for read in reads]
        assert all(read.is_hit() for read in reads)
        with Session(engine) as db, db.begin():
            write(db)
        assert before != [read() for read in reads] == [read.uncached() for read in reads]


async def test_an_async_engine(database, cache, has_triggers, cleanup):
    create_tables(database)
    engine, loads = create_async_engine(database.url(is_async=True)), []
    tracker = cleanup.enter_context(track(cache, engine))
    if has_triggers:
        tracker.install_triggers()

    @cache.cached(600, ignore=["db"])
    async def title(db, number):
        loads.append(number)
        return (await db.get(Book, number)).title

    async def read(number=1):
        async with AsyncSession(engine) as db:
            return await title(db, number)

    try:
        assert [await read(), await read(), await read(2), loads] == ["Tides", "Tides", "Reefs", [1, 2]]
        async with AsyncSession(engine) as db, db.begin():
            await db.execute(update(Book).where(Book.id == 1).values(title="Waves"))
            assert await title(db, 1) == "Waves"
            assert await asyncio.create_task(read(), context=contextvars.Context()) == "Tides"
        async with AsyncSession(engine) as db:
            held, loads[:] = await db.get(Book, 1), []
            assert [await title(db, held.id), await read(), await read(2)] == ["Waves", "Waves", "Reefs"]
        assert loads == ([1] if has_triggers else [1, 2])
        if has_triggers:
            database.execute("UPDATE book SET title = 'Kelp' WHERE id = 1")
            async with asyncio.timeout(PATIENCE):
                while await read() != "Kelp":
                    await asyncio.sleep(0.01)
    finally:
        await engine.dispose()
        await cache.aio.close()


@pytest.mark.parametrize(
    "read",
    [
        lambda db: db.get(Book, 1).author.name,
        lambda db: db.scalars(select(Author).where(Author.id == 1)).one().name,
    ],
    ids=["get", "query"],
)
def test_a_row_in_the_identity_map(tracked, read):
    name = with_session(tracked.cache, read)
    with Session(tracked.engine) as db:
        held = db.get(Book, 1, options=[joinedload(Book.author)])
        assert name(db) == "Ann" and name.is_hit(db)
        tracked.elsewhere(tracked.sql, "UPDATE author SET name = 'Al' WHERE id = 1")
        assert name(db) == held.author.name == "Ann"
    with Session(tracked.engine) as db:
        assert name(db) == "Al"


@pytest.mark.parametrize("is_detached", [False, True])
def test_a_row_as_an_argument(tracked, is_detached, cleanup):
    titles = Counted(tracked.cache, lambda shelf: [book.title for book in shelf.books])

    def shelf():
        db = cleanup.enter_context(Session(tracked.engine))
        found = db.get(Shelf, 1, options=[selectinload(Shelf.books)])
        return (found, db.close() if is_detached else None)[0]

    assert titles(old := shelf()) == ["Tides"] and titles.is_hit(shelf())
    tracked.sql("INSERT INTO shelf_books (shelf_id, book_id) VALUES (1, 2)")
    assert (titles(old), titles(shelf())) == (["Tides"], ["Tides", "Reefs"])
    tracked.sql("UPDATE book SET title = 'Waves' WHERE id = 1")
    assert titles(shelf()) == ["Waves", "Reefs"]


def test_a_session_sees_changes_that_it_hasnt_flushed(tracked):
    title = with_session(tracked.cache, lambda db: db.get(Book, 1).title)
    count = with_session(tracked.cache, lambda db: db.scalar(select(func.count(Book.id))))
    for is_warm in (False, True):
        with Session(tracked.engine) as db:
            (book := db.get(Book, 1)).title = "Draft"
            assert title(db) == book.title
            db.add(Book(title="Kelp"))
            assert count(db) == 4
        with Session(tracked.engine) as db:
            assert (title.is_hit(db), title(db), count(db)) == (is_warm, "Tides", 3)


def test_a_session_that_wrote_in_another_context(tracked):
    """FastAPI runs a dependency in a copy of the request's context."""

    @tracked.cache.cached(600, ignore=["db"])
    def title(db):
        return db.scalar(select(Book.title).where(Book.id == 1))

    with Session(tracked.engine) as db:
        contextvars.Context().run(title, db)
        contextvars.Context().run(db.execute, update(Book).values(title="Waves"))
        assert title(db) == "Waves"


def test_an_invalidation_before_the_session_has_a_connection(library):
    library.track(ignore=["*"])
    count = library.query("SELECT count(*) FROM book")
    with Session(library.engine) as db:
        db.add(Book(title="Kelp"))
        count.cached.invalidate()
        assert library.elsewhere(count) == [(3,)]
        db.commit()
    assert count() == [(4,)]


def test_a_connection_that_is_lost_in_a_transaction(tracked):
    title = tracked.query("SELECT title FROM book WHERE id = 1")
    title()
    with tracked.engine.connect() as connection:
        connection.execute(update(Book).values(title="Waves"))
        connection.invalidate()
        assert title.is_hit()


def test_alembic(library, database):
    tracker, title = library.track(), library.query("SELECT title FROM book WHERE id = 1")
    migrating = create_engine(database.url())
    with migrating.begin() as connection:
        tracker.install_triggers(connection)
    with migrating.begin() as connection:
        context = MigrationContext.configure(connection, opts={"include_name": include_name})
        Operations(context).create_table("later", Column("id", Integer, primary_key=True))
        tracker.install_triggers(connection)
        from alembic.autogenerate import compare_metadata

        assert "cachelayer" not in repr(compare_metadata(context, MetaData()))
    migrating.dispose()
    title()
    assert library.cache._engine.status()["databases"][0]["without_triggers"] == []


@on("sqlite")
def test_a_database_in_memory_and_bad_arguments(vendor, cache, cleanup):
    cleanup.callback((engine := create_engine("sqlite://")).dispose)
    tracker = cleanup.enter_context(track(cache, engine))
    Base.metadata.create_all(engine)
    tracker.install_triggers()
    with Session(engine) as db:
        absent = with_session(cache, lambda db, number: db.get(Author, number) is None)
        assert absent(db, 1) and absent(db, 2)
        db.add(Author(id=1, name="Ann"))
        db.commit()
        assert not absent(db, 1) and absent.is_hit(db, 2)
        assert track(cache, engine) is tracker
        with pytest.raises(ConfigError, match="takes an Engine or an AsyncEngine, not Session"):
            track(cache, db)
