"""Hit ratios with one write in 20 operations, and two writes that are easy to miss."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

from django.db import connection

from benchmarks.database.app import call_and_see_if_hit
from benchmarks.database.matrix import books, save
from benchmarks.database.models import AUTHORS, BOOKS, Author, Book, Review

OPERATIONS = 4000
PATIENCE = 2
"""Seconds. Twice the default `max_staleness`."""


def price(pk):
    return Book.objects.get(pk=pk).price


def author_name(pk):
    return Author.objects.get(slug=f"author-{pk}").name


def books_of_author(pk):
    return books(Book.objects.filter(author=pk))


def review_count(pk):
    return Review.objects.filter(book=pk).count()


def byline(pk):
    book = Book.objects.select_related("author").get(pk=pk)
    return book.title, book.author.name


def change_price(pk, step):
    save(Book, pk, price=1000 + step)


def add_review(pk, step):
    Review.objects.create(book_id=pk, stars=step % 5 + 1)


def rename_author(pk, step):
    save(Author, pk, name=f"Name {step}")


# Each read and write has its number of rows and its weight.
_KEYED_READS = [(price, BOOKS, 4), (author_name, AUTHORS, 1), (books_of_author, AUTHORS, 2)]
_KEYED_READS += [(review_count, BOOKS, 2)]
_WRITES = [(change_price, BOOKS, 5), (add_review, BOOKS, 4), (rename_author, AUTHORS, 1)]
MIXES = {
    "primary keys": ([(price, BOOKS, 1)], [(change_price, BOOKS, 1)]),
    "mixed keys": (_KEYED_READS, _WRITES),
    "mixed keys and a join": ([*_KEYED_READS, (byline, BOOKS, 2)], _WRITES),
}


def run_mixes(app):
    """For each mix, each read's answer and whether it was a hit."""
    return {name: _run_mix(app, name, *mix) for name, mix in MIXES.items()}


def _run_mix(app, name, reads, writes):
    def choose(options):
        function, rows, _ = chance.choices(options, [weight for *_, weight in options])[0]
        return function, chance.randint(1, rows)

    app.reset()
    chance, outcomes = random.Random(0), []
    reads = [(app.cached(read, f"{name} {read.__name__}"), *rest) for read, *rest in reads]
    for read, rows, _ in reads:
        for pk in range(1, rows + 1):
            read(pk)
    for step in range(1, OPERATIONS + 1):
        if step % 20:
            outcomes.append(call_and_see_if_hit(*choose(reads)))
        else:
            write, pk = choose(writes)
            write(pk, step)
    return outcomes


def write_during_a_load(app):
    """Another thread commits after the load's query has run, and before its result is stored."""

    def write():
        Book(pk=1, author_id=1, title="Book 1", price=99).save()
        connection.close()

    def write_after(run, statement, *rest):
        result = run(statement, *rest)
        if "database_book" in statement:
            with ThreadPoolExecutor(1) as pool:
                pool.submit(write).result()
        return result

    app.reset()
    read = app.cached(price, "raced")
    with connection.execute_wrapper(write_after):
        assert read(1) != 99
    return "fresh" if read(1) == 99 else "stale"


def write_by_another_program(app):
    app.reset()
    read, waits = app.cached(price, "outside"), []
    for new_price in range(1001, 1004):
        read(1)
        app.outsider.execute("UPDATE database_book SET price = %s WHERE id = 1", [new_price])
        began = time.perf_counter()
        while read(1) != new_price:
            if time.perf_counter() - began > PATIENCE:
                return "stale"
            time.sleep(0.005)
        waits.append(time.perf_counter() - began)
    return f"fresh within {max(waits):.2f} s"
