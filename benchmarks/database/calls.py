"""The hits and writes that are timed. The parent asks each process for one round at a time."""

import time
from functools import cache, partial

from benchmarks.database.app import call_and_see_if_hit
from benchmarks.database.contenders import TTL
from benchmarks.database.models import Author, Book, Review
from benchmarks.timing import ROUND_SECONDS


def three_querysets(pk):
    """Tuples, because the peers would spend longer on unpickling models."""
    return (
        Author.objects.filter(pk=pk).values_list("name"),
        Book.objects.filter(author=pk).values_list("title", "price"),
        Review.objects.filter(book=pk).values_list("stars"),
    )


def three_queries(pk):
    return [list(queryset) for queryset in three_querysets(pk)]


def _checked_hit(function):
    call = partial(function, 7)
    first = call()
    assert call_and_see_if_hit(call) == (first, True)
    return call


def hit(app):
    return _checked_hit(app.cached(three_queries, "three queries"))


def cached_as_hit(app):
    """Cacheops' way to follow the rows of each argument: the querysets are built in every call."""
    from cacheops import cached_as

    return _checked_hit(lambda pk: cached_as(*three_querysets(pk), timeout=TTL)(three_queries)(pk))


def prepared_cached_as_hit(app):
    """Cacheops' fastest way: the querysets are built once, for the one argument."""
    from cacheops import cached_as

    return _checked_hit(cached_as(*three_querysets(7), timeout=TTL)(three_queries))


def no_hit(app):
    return partial(three_queries, 7)


def save(app):
    book = Book.objects.get(pk=200)

    def change():
        book.price += 1
        book.save()

    return change


def create(app):
    return partial(Review.objects.create, book_id=200, stars=3)


def update_by_another_program(app):
    return partial(app.outsider.execute, "UPDATE database_book SET price = price + 1 WHERE id = %s", [201])


@cache
def _prepare(app, name):
    return globals()[name](app)


def reset(app):
    app.reset()


def one_round(app, name):
    """Seconds for one call of what the function `name` returns."""
    call, count = _prepare(app, name), 0
    call()  # The process has been idle.
    began = time.perf_counter()
    while (spent := time.perf_counter() - began) < ROUND_SECONDS:
        for _ in range(20):
            call()
        count += 20
    return spent / count
