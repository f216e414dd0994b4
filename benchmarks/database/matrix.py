"""Each kind of read, before and after each kind of write."""

from contextlib import suppress

from django.db import connection, transaction
from django.db.models import Avg, Count, Exists, F, OuterRef, Q, Subquery, Sum

from benchmarks.database.app import call_and_see_if_hit
from benchmarks.database.models import BOOKS, Author, Book, Ebook, Label, Listing, Review, execute


def show(rows, *fields):
    return sorted(tuple(getattr(row, field) for field in fields) for row in rows)


def books(rows):
    return show(rows, "pk", "title", "price")


def reviews_of_outer_book():
    return Review.objects.filter(book=OuterRef("pk"))


READS = {
    "primary key": lambda: books(Book.objects.filter(pk=1)),
    "unique key": lambda: show(Author.objects.filter(slug="author-1"), "name"),
    "absent row": lambda: books(Book.objects.filter(pk=BOOKS + 1)),
    "list of keys": lambda: books(Book.objects.filter(pk__in=[1, 2, 4])),
    "foreign key": lambda: books(Book.objects.filter(author=1)),
    "another foreign key": lambda: books(Book.objects.filter(author=2)),
    "other column": lambda: books(Book.objects.filter(title="Book 1")),
    "range": lambda: books(Book.objects.filter(price__lt=15)),
    "or": lambda: books(Book.objects.filter(Q(pk=4) | Q(price=11))),
    "first few": lambda: books(Book.objects.order_by("price", "pk")[:5]),
    "count": lambda: Review.objects.filter(book=1).count(),
    "exists": lambda: Review.objects.filter(book=1, stars=5).exists(),
    "aggregate": lambda: Book.objects.aggregate(total=Sum("price")),
    "group by": lambda: show(Author.objects.filter(pk__lte=2).annotate(n=Count("books")), "pk", "n"),
    "average over a join": lambda: Review.objects.filter(book__author=1).aggregate(mean=Avg("stars")),
    "filter on a join": lambda: books(Book.objects.filter(author__name="Author 1")),
    "select_related": lambda: [b.author.name for b in Book.objects.select_related("author").filter(pk=1)],
    "values over a join": lambda: list(Book.objects.filter(pk=1).values_list("title", "author__name")),
    "lazy load": lambda: [book.author.name for book in Book.objects.filter(pk=1)],
    "prefetch": lambda: [books(a.books.all()) for a in Author.objects.filter(pk=1).prefetch_related("books")],
    "many to many": lambda: show(Label.objects.filter(books=1), "name"),
    "many to many, reversed": lambda: books(Book.objects.filter(labels=2)),
    "in a subquery": lambda: books(Book.objects.filter(pk__in=Review.objects.filter(stars=5).values("book"))),
    "not exists": lambda: books(Book.objects.filter(~Exists(reviews_of_outer_book()), pk__lte=3)),
    "subquery as a column": lambda: list(
        Book.objects.filter(pk=1).values_list(
            Subquery(reviews_of_outer_book().order_by("-stars").values("stars")[:1])
        )
    ),
    "union": lambda: books(Book.objects.filter(pk=1).union(Book.objects.filter(author=2))),
    "inheritance": lambda: show(Ebook.objects.filter(pk=2), "title", "price", "size"),
    "view": lambda: show(Listing.objects.filter(pk=1), "title", "author_name"),
    "raw SQL": lambda: execute("SELECT title, price FROM database_book WHERE id = %s", 1),
    "raw CTE": lambda: execute(
        "WITH own AS (SELECT id FROM database_book WHERE author_id = %s)"
        " SELECT sum(stars) FROM database_review JOIN own ON own.id = book_id",
        1,
    ),
}


def save(model, pk, **fields):
    row = model.objects.get(pk=pk)
    for name, value in fields.items():
        setattr(row, name, value)
    row.save()


@transaction.atomic
def save_around_a_savepoint():
    save(Book, 1, price=50)
    with suppress(LookupError), transaction.atomic():
        save(Book, 2, price=60)
        raise LookupError


def execute_many():
    with connection.cursor() as cursor:
        cursor.executemany("UPDATE database_book SET price = %s WHERE id = %s", [(70, 1), (80, 2)])


MODEL_WRITES = {
    "save": lambda: save(Book, 1, title="Renamed", price=99),
    "save a parent": lambda: save(Author, 1, name="Renamed"),
    "save a unique key": lambda: save(Author, 1, slug="renamed"),
    "save a child": lambda: save(Review, 1, stars=5),
    "save a label": lambda: save(Label, 1, name="Renamed"),
    "save a subclass": lambda: save(Ebook, 2, title="Renamed", size=1),
    "save a base class": lambda: save(Book, 2, price=99),
    "move to another parent": lambda: save(Book, 1, author_id=2),
    "create": lambda: Book.objects.create(author_id=1, title="New", price=1),
    "create a child": lambda: Review.objects.create(book_id=1, stars=5),
    "delete": lambda: Review.objects.filter(book=1).delete(),
    "delete with a cascade": lambda: Author.objects.get(pk=1).delete(),
    "add a label": lambda: Book.objects.get(pk=1).labels.add(2),
    "clear the labels": lambda: Book.objects.get(pk=1).labels.clear(),
    "savepoint": save_around_a_savepoint,
}
"""These send Django's signals, which is what cacheops says that it follows."""

OTHER_WRITES = {
    "update()": lambda: Book.objects.filter(author=1).update(price=F("price") + 20),
    "bulk_create": lambda: Review.objects.bulk_create([Review(book_id=n, stars=5) for n in (1, 2)]),
    "bulk_update": lambda: Book.objects.bulk_update([Book(pk=n, title="Renamed") for n in (1, 2)], ["title"]),
    "upsert": lambda: Author.objects.bulk_create(
        [Author(slug="author-1", name="Renamed")],
        update_conflicts=True,
        unique_fields=["slug"],
        update_fields=["name"],
    ),
    "raw SQL": lambda: execute("UPDATE database_book SET price = %s WHERE id = %s", 99, 1),
    "executemany": execute_many,
    "truncate": lambda: execute("TRUNCATE database_review"),
}


def run(app):
    """For each pair: the answer before, whether that was a hit, the answer after, and the kind of write."""
    reads = {name: app.cached(read, name) for name, read in READS.items()}
    outcomes = {}
    for write_name, write in (MODEL_WRITES | OTHER_WRITES).items():
        app.reset()
        for read in reads.values():
            read()
        before = {name: call_and_see_if_hit(read) for name, read in reads.items()}
        write()
        for name, read in reads.items():
            outcomes[name, write_name] = *before[name], read(), write_name in MODEL_WRITES
    return outcomes
