"""Each library patches Django, so each gets its own process, its own database and its own part of Redis."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pkgutil import resolve_name

import django
import psycopg
from django.conf import settings

TTL = 3600


@dataclass(frozen=True)
class Contender:
    name: str
    library: str | None = None
    tracks: bool = False
    triggers: bool = False
    local_tier: bool = True


UNCACHED = Contender("no cache")
CACHEOPS = Contender("django-cacheops", "cacheops")
CACHALOT = Contender("django-cachalot", "cachalot")
BY_TABLE = Contender("cachelayer", "cachelayer", tracks=True)
BY_ROW = Contender("cachelayer with triggers", "cachelayer", tracks=True, triggers=True)
UNTRACKED = Contender("cachelayer without `track`", "cachelayer")
SHARED_BY_ROW = Contender(BY_ROW.name, "cachelayer", tracks=True, triggers=True, local_tier=False)
SHARED_UNTRACKED = Contender(UNTRACKED.name, "cachelayer", local_tier=False)
CONTENDERS = UNCACHED, CACHEOPS, CACHALOT, BY_TABLE, BY_ROW, UNTRACKED, SHARED_BY_ROW, SHARED_UNTRACKED


def connect(port, database):
    """A connection that no library knows of."""
    return psycopg.connect(host="127.0.0.1", port=port, user="postgres", dbname=database, autocommit=True)


class Process(ProcessPoolExecutor):
    def __init__(self, contender, number, postgres_port, redis_port):
        super().__init__(1, multiprocessing.get_context("spawn"))
        database, redis_url = f"shop{number}", f"redis://127.0.0.1:{redis_port}/{number}"
        with connect(postgres_port, "postgres") as connection:
            connection.execute(f"CREATE DATABASE {database}")
        self._started = self.submit(_start, contender, postgres_port, database, redis_url)

    def __call__(self, function, *arguments):
        """Run "module:function" of this package there. Only that process can import the models."""
        self._started.result()
        return self.submit(_call, function, *arguments).result()


_app = None


def _start(contender, postgres_port, database, redis_url):
    global _app
    address = {"HOST": "127.0.0.1", "PORT": postgres_port, "USER": "postgres", "NAME": database}
    settings.configure(
        DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", **address}},
        DEFAULT_AUTO_FIELD="django.db.models.AutoField",
        INSTALLED_APPS=[__package__, *{contender.library} & {"cacheops", "cachalot"}],
        CACHEOPS={"*.*": {"ops": "all", "timeout": TTL}},
        CACHEOPS_REDIS=redis_url,
        # For cachalot. It is faster than Django's own backend for Redis.
        CACHES={"default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": redis_url}},
    )
    django.setup()
    _app = resolve_name(f"{__package__}.app:App")(contender, redis_url)


def _call(function, *arguments):
    return resolve_name(f"{__package__}.{function}")(_app, *arguments)
