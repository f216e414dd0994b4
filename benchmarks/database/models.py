"""A bookshop, and its rows."""

from django.db import connection, models, transaction

AUTHORS, BOOKS, LABELS = 100, 300, 10


class Author(models.Model):
    slug = models.SlugField(unique=True)
    name = models.CharField(max_length=100)


class Label(models.Model):
    name = models.CharField(max_length=100)


class Book(models.Model):
    author = models.ForeignKey(Author, models.CASCADE, related_name="books")
    title = models.CharField(max_length=100)
    price = models.IntegerField()
    labels = models.ManyToManyField(Label, related_name="books")


class Ebook(Book):
    size = models.IntegerField()


class Review(models.Model):
    book = models.ForeignKey(Book, models.CASCADE, related_name="reviews")
    stars = models.IntegerField()


class Listing(models.Model):
    """A view in the database."""

    title = models.CharField(max_length=100)
    author_name = models.CharField(max_length=100)

    class Meta:
        managed = False


def execute(statement, *parameters):
    with connection.cursor() as cursor:
        cursor.execute(statement, parameters)
        return cursor.fetchall() if cursor.description else None


def create_tables():
    with connection.schema_editor() as editor:
        for model in (Author, Label, Book, Ebook, Review):
            editor.create_model(model)
    execute(
        "CREATE VIEW database_listing AS SELECT book.id, title, name AS author_name"
        " FROM database_book book JOIN database_author author ON author.id = author_id"
    )


@transaction.atomic
def reset_rows():
    """Author 1 has books 1 to 3, and so on. Each book has two reviews and a label. Book 2 is an ebook."""
    execute("TRUNCATE database_author, database_label RESTART IDENTITY CASCADE")
    for target, values, count in [
        ("author (slug, name)", "'author-' || n, 'Author ' || n", AUTHORS),
        ("label (name)", "'Label ' || n", LABELS),
        ("book (author_id, title, price)", "(n + 2) / 3, 'Book ' || n, 10 + n", BOOKS),
        ("ebook (book_ptr_id, size)", "2, 500", 1),
        ("book_labels (book_id, label_id)", f"n, mod(n - 1, {LABELS}) + 1", BOOKS),
        ("review (book_id, stars)", "(n + 1) / 2, mod(n, 4) + 1", 2 * BOOKS),
    ]:
        execute(f"INSERT INTO database_{target} SELECT {values} FROM generate_series(1, {count}) n")
