"""Ways to switch off one guard of promise 9 in a process, to show that the checker would notice."""

from cachelayer.db import database, watch
from cachelayer.runtime import transactions


def no_delivery_by_the_writer():
    database.Database.deliver = lambda *_, **__: None


def no_delivery_by_the_poller():
    def discard(self, link):
        self._outbox.remove(link, self._outbox.read(link, 1000))
        link.commit()
        return True

    database.Database.poll = discard


def slow_pollers():
    database._POLLS_IN_MAX_STALENESS, database._LONGEST_POLL = 0.1, 10


def no_wait_for_the_commit():
    async def check(_):
        return True

    watch.DatabaseTransaction.check_for_commit = lambda self: check


def no_hiding_from_the_writer():
    transactions.Transaction.hides = lambda *_: False


def no_snapshots():
    watch.Watch._keeps_snapshot = lambda *_: False
    watch.DatabaseTransaction.keeps_snapshot = property(lambda self: False, lambda self, value: None)
