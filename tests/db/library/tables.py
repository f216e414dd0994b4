"""The library's tables, for Django. Import it once Django is set up."""

from django.db import models


class Row(models.Model):
    class Meta:
        abstract, app_label, managed = True, "library", False


class Author(Row):
    id = models.IntegerField(primary_key=True)
    name = models.CharField(max_length=40, unique=True)

    class Meta(Row.Meta):
        db_table = "author"


class Book(Row):
    id = models.AutoField(primary_key=True)
    title = models.CharField(max_length=40)
    pages = models.IntegerField(default=1)
    author = models.ForeignKey(Author, models.DO_NOTHING, null=True, related_name="books")

    class Meta(Row.Meta):
        db_table, ordering = "book", ("id",)


class Novel(Book):
    book_ptr = models.OneToOneField(
        Book, models.DO_NOTHING, primary_key=True, parent_link=True, db_column="id"
    )
    plot = models.CharField(max_length=40)

    class Meta(Row.Meta):
        db_table = "novel"


class Shelf(Row):
    id = models.IntegerField(primary_key=True)
    label = models.CharField(max_length=40)
    books = models.ManyToManyField(Book, through="Shelving")

    class Meta(Row.Meta):
        db_table = "shelf"


class Shelving(Row):
    id = models.AutoField(primary_key=True)
    shelf = models.ForeignKey(Shelf, models.DO_NOTHING)
    book = models.ForeignKey(Book, models.DO_NOTHING)

    class Meta(Row.Meta):
        db_table = "shelf_books"
