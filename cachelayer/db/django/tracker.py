"""`track` for Django."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

from django.db import connections
from django.db.models.signals import post_migrate
from django.db.utils import load_backend

from cachelayer.cache import Cache
from cachelayer.db.dialects import dialect_of
from cachelayer.db.django.connections import DjangoLink, add_follower, remove_follower
from cachelayer.db.django.rows import follow_rows
from cachelayer.db.link import Link
from cachelayer.db.tracker import Tracker, Work
from cachelayer.db.triggers import installation
from cachelayer.db.watch import Watch
from cachelayer.errors import ConfigError
from cachelayer.runtime import cleanup, process
from cachelayer.runtime.load_context import Load
from cachelayer.units import Duration

if TYPE_CHECKING:
    from cachelayer.db.database import Database

_trackers: list["DjangoTracker"] = []


def track(
    cache: Cache,
    using: str | Iterable[str] | None = None,
    ignore: Iterable[Any] = (),
    *,
    replica_lag: Duration | None = None,
    wait: bool = False,
) -> Tracker:
    """Make cached results depend on what their queries read, and have each commit invalidate them.

    Call it once in every process that reads or writes, as in an `AppConfig.ready`. It runs no query.

    Args:
        cache: The cache. For Django's own, give `django.core.cache.cache.cache`.
        using: The alias of a database, or several. By default, all of `DATABASES`.
        ignore: Tables that results don't depend on: models, names, or patterns such as `"silk_*"`.
        replica_lag: The most by which a read from a replica can be behind. A result isn't stored if its rows
            were written within that time.
        wait: Make each commit wait until every process has dropped its local copies of the old results.

    Returns:
        The tracker, whose `install_triggers` makes it follow single rows and other programs' writes.

    Raises:
        ConfigError: An alias is unknown, or its database isn't PostgreSQL, MySQL, MariaDB or SQLite.
    """
    tracker = DjangoTracker(cache, using, ignore, replica_lag, wait)
    for other in _trackers:
        if other._engine is tracker._engine and other.aliases & tracker.aliases:
            tracker._check_same(other)
            if not tracker.aliases <= other.aliases:
                raise ConfigError(
                    "this cache already tracks some of these databases: name the others in using="
                )
            return other
    tracker._begin()
    return tracker


class DjangoTracker(Tracker):
    def __init__(
        self,
        cache: Cache,
        using: str | Iterable[str] | None,
        ignore: Iterable[Any],
        replica_lag: Duration | None,
        wait: bool,
    ) -> None:
        super().__init__(cache, ignore, replica_lag, wait)
        real = [
            alias for alias in connections if not connections.settings[alias]["ENGINE"].endswith(".dummy")
        ]
        self.aliases = frozenset(real if using is None else [using] if isinstance(using, str) else using)
        if not real:
            raise ConfigError("DATABASES has no database to track")
        if not self.aliases or not self.aliases.issubset(real):
            raise ConfigError(
                f"using={using!r} must name some of the aliases in DATABASES: {', '.join(real)}"
            )
        for alias in self.aliases:
            dialect_of(connections[alias].vendor)
        self._lock, self._by_alias = process.Lock(), dict[str, tuple[Hashable, "Database"]]()

    def _begin(self) -> None:
        super()._begin()
        _trackers.append(self)
        for alias in self.aliases:
            self._database(connections[alias])
        add_follower(self)
        post_migrate.connect(self._after_migrate)

    def close(self) -> None:
        if self in _trackers:
            _trackers.remove(self)
        post_migrate.disconnect(self._after_migrate)
        remove_follower(self)
        super().close()

    def watch(self, connection: Any) -> Watch | None:
        if connection.alias not in self.aliases or vars(connection).get("_cachelayer_own"):
            return None
        database = self._database(connection)
        return Watch(self._engine, database.dialect, database)

    def let_go(self) -> None:
        for database in self._databases.copy():
            database.stop_polling()

    def _database(self, connection: Any) -> "Database":
        """Django's test runner points an alias at another database."""
        settings, alias = dict(connection.settings_dict), connection.alias
        place = settings["NAME"], settings["HOST"], settings["PORT"]
        with self._lock:
            old_place, old = self._by_alias.get(alias, (None, None))
            if old and old_place == place:
                return old
            is_in_memory = connection.vendor == "sqlite" and connection.is_in_memory_db()
            connect = None if is_in_memory else partial(_with_connection, settings, alias)
            database = self._open_database(dialect_of(connection.vendor), connect)
            self._by_alias[alias] = place, database
        if old:
            self._close_database(old)
        return database

    def _is_tracked(self, alias: str) -> bool:
        return alias in self.aliases

    def _follow_rows(self, load: Load, value: object) -> None:
        follow_rows(load, value, self._is_tracked)

    def _table_name(self, ignored: Any) -> str:
        name = getattr(getattr(ignored, "_meta", None), "db_table", ignored)
        if not isinstance(name, str):
            raise ConfigError(f"ignore takes models and the names of tables, not {type(ignored).__name__}")
        return name

    def _with_each(self, connection: Any, work: Work) -> None:
        given = getattr(connection, "connection", None) if hasattr(connection, "deferred_sql") else connection
        if given is not None and getattr(given, "alias", None) not in self.aliases:
            if hasattr(given, "alias"):  # A migration runs on every database.
                return
            raise ConfigError(f"give a Django connection, not {type(given).__name__}")
        for wrapper in [given] if given else [connections[alias] for alias in sorted(self.aliases)]:
            wrapper.ensure_connection()
            execute = (
                partial(_execute, wrapper) if wrapper.in_atomic_block or not wrapper.autocommit else None
            )
            work(self._database(wrapper), DjangoLink(wrapper), execute)

    def _after_migrate(self, using: str, app_config: Any, apps: Any = None, **_: object) -> None:
        """A migration adds tables and keys, and on SQLite it drops a table's triggers."""
        if using in self.aliases and _is_first_with_models(app_config):
            (wrapper := connections[using]).ensure_connection()
            database = self._database(wrapper)
            catalog = database.read_catalog(DjangoLink(wrapper))
            if catalog.schema.has_outbox and len(installation(database.dialect, catalog, False)) > 1:
                self.install_triggers(wrapper)


def _is_first_with_models(app_config: Any) -> bool:
    """The signal comes once for each app."""
    return app_config is next(
        (each for each in app_config.apps.get_app_configs() if each.models_module), None
    )


def _execute(wrapper: Any, sql: str) -> None:
    with wrapper.cursor() as cursor:
        cursor.execute(sql)


def _with_connection(settings: dict[str, Any], alias: str, work: Callable[[Link], None]) -> None:
    options = {name: value for name, value in settings["OPTIONS"].items() if name != "pool"}
    own = settings | {"OPTIONS": options, "AUTOCOMMIT": True}
    with closing(load_backend(settings["ENGINE"]).DatabaseWrapper(own, alias)) as wrapper:
        wrapper._cachelayer_own = True
        wrapper.connect()
        cleanup.release_connections()  # A receiver of connection_created may have opened another.
        work(DjangoLink(wrapper))
