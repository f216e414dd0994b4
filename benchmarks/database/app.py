"""What a contender's process holds."""

import redis
from django.db import connection

from benchmarks.database.contenders import TTL, connect
from benchmarks.database.models import create_tables, execute, reset_rows
from cachelayer import Cache
from cachelayer.db.django import track


class App:
    def __init__(self, contender, redis_url):
        self.contender, self.cache = contender, None
        self._redis = redis.Redis.from_url(redis_url)
        self.outsider = connect(connection.settings_dict["PORT"], connection.settings_dict["NAME"])
        create_tables()
        reset_rows()
        execute("ANALYZE")
        if contender.library == "cachelayer":
            options = {} if contender.local_tier else {"local_entries": 0}
            self.cache = Cache(redis_url, namespace=connection.settings_dict["NAME"], timeout=5, **options)
        if contender.tracks:
            self._tracker = track(self.cache)
        if contender.triggers:
            self._tracker.install_triggers()

    def cached(self, function, name):
        """The peers cache each query by themselves, so they take the function as it is."""
        return self.cache.cached(TTL, name=name)(function) if self.cache else function

    def reset(self):
        # Through Django, so that no invalidation comes late and hides a change that was missed.
        reset_rows()
        if self.cache:
            self.cache.clear(wait=True)
        else:
            self._redis.flushdb()


def call_and_see_if_hit(function, *arguments):
    """For every library, a hit is a call that sends the database nothing."""
    statements = []

    def record(run, statement, *rest):
        statements.append(statement)
        return run(statement, *rest)

    with connection.execute_wrapper(record):
        return function(*arguments), not statements
