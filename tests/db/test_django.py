"""What is particular to Django's ORM."""

import asyncio
import subprocess
import sys
import textwrap

import pytest
from django.db.models import F, Sum

from cachelayer import ConfigError
from cachelayer.db.django import track
from tests.db.conftest import on
from tests.db.libraries import Counted, DjangoLibrary


@pytest.fixture
def orm():
    return DjangoLibrary


@pytest.fixture
def m(library):
    from tests.db.library import tables

    return tables


def test_querysets_follow_the_orms_writes(tracked, m, vendor):
    books, authors = m.Book.objects, m.Author.objects
    reads = [
        lambda: [(b.title, b.author and b.author.name) for b in books.filter(pk__in=[1, 4])],
        lambda: [(b.title, b.author.name) for b in books.select_related("author").filter(author=2)],
        lambda: [[b.pages for b in a.books.all()] for a in authors.prefetch_related("books").order_by("id")],
        lambda: [b.title for b in m.Shelf.objects.get(pk=1).books.all()],
        lambda: list(m.Novel.objects.filter(pk=2).values_list("title", "plot")),
        lambda: books.aggregate(total=Sum("pages")),
        lambda: [b.title for b in books.raw("SELECT * FROM book WHERE author_id = %s ORDER BY id", [1])],
    ]
    target = {} if vendor == "mysql" else {"unique_fields": ["id"]}
    writes = [
        lambda: m.Book(id=1, title="Waves", author_id=1).save(),
        lambda: books.create(title="Kelp", author_id=2),
        lambda: books.filter(author=1).update(pages=F("pages") + 1),
        lambda: books.bulk_update([m.Book(id=1, author_id=2)], ["author"]),
        lambda: authors.bulk_create(
            [m.Author(2, "Di")], update_conflicts=True, update_fields=["name"], **target
        ),
        lambda: m.Shelf(pk=1).books.add(2, 3),
        lambda: m.Novel(id=2, title="Shoals", plot="sand", author_id=1).save(),
        lambda: authors.update_or_create(id=2, defaults={"name": "Ed"}),
        lambda: authors.filter(pk=2).delete(),
    ]
    reads = [Counted(tracked.cache, read) for read in reads]
    for write in writes:
        before = [read() for read in reads]
        assert all(read.is_hit() for read in reads)
        write()
        assert before != [read() for read in reads] == [read.uncached() for read in reads]


def test_a_queryset_that_is_returned_unevaluated(library, m, open_cache):
    cache = open_cache("memory://", pickle_secret="a secret for the tests")
    library.track(cache=cache)
    books = Counted(cache, lambda: m.Book.objects.filter(author=2))
    assert len(books()) == 1 and books.is_hit()
    m.Book.objects.create(title="Kelp", author_id=2)
    assert len(books()) == 2


def test_a_row_as_an_argument(tracked, m):
    line = Counted(tracked.cache, lambda book: f"{book.title} by {book.author.name}")

    def book():
        return m.Book.objects.select_related("author").get(pk=1)

    assert line(old := book()) == "Tides by Ann" and line.is_hit(book())
    m.Author.objects.filter(pk=1).update(name="Al")
    assert line(old) == "Tides by Ann"  # It is right for that caller, and for no other.
    assert line(book()) == "Tides by Al" and line.is_hit(book())
    m.Book.objects.filter(pk=1).update(title="Waves")
    (unsaved := book()).title = "Draft"
    assert (line(unsaved), line(book())) == ("Draft by Al", "Waves by Al")


def test_rows_that_were_prefetched_or_just_created(tracked, m):
    count = Counted(tracked.cache, lambda authors: len(authors[0].books.all()))

    def authors():
        return list(m.Author.objects.prefetch_related("books").filter(pk=1))

    assert count(old := authors()) == 2 and count.is_hit(authors())
    new = m.Book.objects.create(title="Kelp", author_id="1", pages="7")
    assert (count(old), count(authors())) == (2, 3)
    title = Counted(tracked.cache, lambda book: book.title)
    assert title(new) == "Kelp" and title.is_hit(new)


def test_async_loaders(tracked, m):
    @tracked.cache.cached(600)
    async def line(book):
        loads.append(book.pk)
        return book.title, await m.Author.objects.acount()

    async def main():
        from asgiref.sync import sync_to_async

        found = []
        for write in (lambda: asyncio.sleep(0), m.Author(9, "Di").asave, m.Book(1, "Waves").asave):
            await write()
            found += [await line(await m.Book.objects.aget(pk=1)) for _ in range(2)]
        await sync_to_async(tracked.end_thread)()
        await tracked.cache.aio.close()
        return found[1::2]

    loads = []
    assert asyncio.run(main()) == [("Tides", 3), ("Tides", 4), ("Waves", 4)] and len(loads) == 3


@on("sqlite")
def test_an_insert_that_returns_rows_is_committed_before_it_is_invalidated(library, m, database, monkeypatch):
    library.track()
    m.Book.objects.count()
    seen, invalidate = [], library.cache._engine.local.invalidate

    def look(names):
        seen.append(database.execute("SELECT count(*) FROM book"))
        invalidate(names)

    monkeypatch.setattr(library.cache._engine.local, "invalidate", look)
    assert m.Book.objects.create(title="Kelp").pk == 4
    assert seen[0] == [(4,)]


@on("postgresql")
@pytest.mark.parametrize("is_debugging", [False, True])
def test_copy_and_composed_statements(tracked, is_debugging):
    from psycopg import sql

    count, tracked.connection.force_debug_cursor = tracked.query("SELECT count(*) FROM author"), is_debugging
    count()
    with tracked.connection.cursor() as cursor:
        assert not hasattr(cursor, "copy_expert")
        with cursor.copy("COPY author FROM STDIN") as stream:
            stream.write_row((4, "Di"))
        assert count() == [(4,)]
        cursor.execute(sql.SQL("DELETE FROM {} WHERE id = 4").format(sql.Identifier("author")))
        assert count() == [(3,)]


@on("postgresql")
def test_copying_out_and_streaming(tracked):
    def copy(sql):
        with tracked.connection.cursor() as cursor, cursor.copy(sql) as transfer:
            return str(list(transfer.rows()))

    def stream(sql, *values):
        with tracked.connection.cursor() as cursor:
            return str(list(cursor.stream(sql, values)))

    reads = [
        Counted(tracked.cache, lambda: copy("COPY book (title) TO STDOUT")),
        Counted(tracked.cache, lambda: copy("COPY (SELECT title FROM book) TO STDOUT")),
        Counted(tracked.cache, lambda: stream("SELECT title FROM book WHERE id = %s", 1)),
    ]
    assert all("Tides" in read() for read in reads) and all(read.is_hit() for read in reads)
    for title, write in [
        ("Waves", lambda sql: tracked.sql(sql)),
        ("Kelp", lambda sql: stream(f"{sql} RETURNING id")),
        ("Shoals", lambda sql: copy(f"COPY ({sql} RETURNING id) TO STDOUT")),
    ]:
        write(f"UPDATE book SET title = '{title}' WHERE id = 1")
        assert [title in read() for read in reads] == [True] * 3


def test_our_statements_are_not_among_the_apps(with_triggers, m):
    from django.test.utils import CaptureQueriesContext

    with CaptureQueriesContext(with_triggers.connection) as queries:
        m.Book.objects.filter(pk=1).update(title="Waves")
    assert len(queries) == 1


@on("sqlite")
def test_bad_arguments(library, m):
    from django.core.cache import cache as not_ours

    for arguments, problem in [
        ((not_ours,), "takes a cachelayer Cache"),
        ((library.cache, "nowhere"), "must name some of the aliases"),
        ((library.cache, library.alias, "book"), "must be a list"),
        ((library.cache, library.alias, [1]), "takes models"),
    ]:
        with pytest.raises(ConfigError, match=problem):
            track(*arguments)
    assert library.track(ignore=[m.Book]) is library.track(ignore=["book"])
    with pytest.raises(ConfigError, match="other options"):
        library.track()


PROJECT = {
    "settings.py": """
        import pymysql
        pymysql.install_as_MySQLdb()
        SECRET_KEY, INSTALLED_APPS, DATABASES = "a secret for the tests", ["shop"], {{"default": {database}}}
        CACHES = {{"default": {{"BACKEND": "cachelayer.web.django.DjangoCache", "LOCATION": "{url}"}}}}
        DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
    """,
    "shop/__init__.py": "",
    "shop/apps.py": """
        from django.apps import AppConfig
        from django.core.cache import cache
        from cachelayer.db.django import track

        class Shop(AppConfig):
            name = "shop"

            def ready(self):
                self.tracker = track(cache.cache)
    """,
    "shop/models.py": """
        from django.db import models

        class Item(models.Model):
            price = models.IntegerField(default=1)

        class Later(models.Model):
            pass
    """,
    "shop/migrations/__init__.py": "",
    "shop/migrations/0001_initial.py": """
        from django.apps import apps
        from django.db import migrations as m, models

        def install(_, editor):
            apps.get_app_config("shop").tracker.install_triggers(editor.connection)

        class Migration(m.Migration):
            operations = [
                m.CreateModel("Item", [("id", models.AutoField(primary_key=True))]),
                m.AddField("Item", "code", models.IntegerField(default=0)),
                m.AlterUniqueTogether("Item", [("id", "code")]),
                m.RunPython(install, atomic=False),
            ]
    """,
    "shop/migrations/0002_later.py": """
        from django.db import migrations as m, models

        class Migration(m.Migration):
            dependencies = [("shop", "0001_initial")]
            operations = [
                m.AlterUniqueTogether("Item", []),
                m.RemoveField("Item", "code"),
                m.AddField("Item", "price", models.IntegerField(default=1)),
                m.RunSQL("INSERT INTO shop_item (id, price) VALUES (9, 1)"),
                m.RunSQL("DELETE FROM shop_item"),
                m.CreateModel("Later", [("id", models.AutoField(primary_key=True))]),
            ]
    """,
    "shop/tests.py": """
        from contextlib import suppress
        from django.core.cache import cache
        from django.db import transaction
        from django.test import TestCase, TransactionTestCase
        from shop.models import Item

        @cache.cache.cached("1h")
        def prices(**conditions):
            return sorted(Item.objects.filter(**conditions).values_list("price", flat=True))

        class InATransaction(TestCase):
            @classmethod
            def setUpTestData(cls):
                Item.objects.create(price=1)

            def test_once(self):
                self.assertEqual(prices(), [1])
                Item.objects.bulk_create([Item(price=2)])
                self.assertEqual(prices(), [1, 2])
                with self.assertNumQueries(0):
                    prices()
                with suppress(KeyError), transaction.atomic():
                    Item.objects.all().delete()
                    self.assertEqual(prices(), [])
                    raise KeyError
                self.assertEqual(prices(), [1, 2])
                with transaction.atomic():
                    Item.objects.update(price=3)
                self.assertEqual(prices(), [3, 3])

            test_again = test_once

        class WithCommits(TransactionTestCase):
            def test_once(self):
                self.assertEqual(prices(), [])
                self.assertEqual(cache.cache._engine.status()["databases"][0]["without_triggers"], [])
                item = Item.objects.create(price=5)
                self.assertEqual(prices(pk=item.pk), [5])
                Item.objects.create(price=6)
                with self.assertNumQueries(0):
                    prices(pk=item.pk)
                self.assertEqual(prices(), [5, 6])

            test_again = test_once
    """,
}


def test_migrations_and_the_test_runner(database, shared_redis, namespace, tmp_path):
    """The triggers survive a later migration, and the runner can drop its database."""
    given = {"database": database.django_settings(), "url": f"{shared_redis.url}?namespace={namespace}"}
    for name, text in PROJECT.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text).format(**given))
    command = [sys.executable, "-m", "django", "test", "--settings=settings", "--noinput"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "Ran 4 tests" in done.stderr and "failed" not in done.stderr, done.stderr
