"""Connections to databases and services. A connection may belong to a tenant without showing it."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from inspect import Parameter
from typing import Annotated, Any, get_args, get_origin

_CLASSES = {
    "sqlalchemy": """Session AsyncSession scoped_session async_scoped_session
        Engine AsyncEngine Connection AsyncConnection""",
    "sqlite3": "Connection Cursor",
    "aiosqlite": "Connection",
    "psycopg": "BaseConnection BaseCursor",
    "psycopg_pool": "BasePool",
    "psycopg2": "connection cursor AbstractConnectionPool",
    "asyncpg": "Connection Pool PoolConnectionProxy",
    "pymysql": "Connection",
    "pymongo": "MongoClient AsyncMongoClient",
    "redis": "Redis RedisCluster ConnectionPool",
    "httpx": "BaseClient",
    "aiohttp": "ClientSession",
    "django": "BaseDatabaseWrapper",
}
_ADDRESS_ATTRIBUTES = "url", "base_url", "dsn", "conninfo"


def is_connection(cls: type) -> bool:
    return any(
        base.__name__ in _CLASSES.get(str(base.__module__).partition(".")[0], "").split()
        for base in cls.__mro__
    )


def address_of(connection: Any) -> str | None:
    """The connection's address, if it has one. The address may contain a password."""
    with suppress(Exception):
        if options := getattr(getattr(connection, "connection_pool", connection), "connection_kwargs", None):
            return repr([options.get(name) for name in ("host", "port", "path", "db", "username")])
        addresses = [str(getattr(connection, name, "")) for name in _ADDRESS_ATTRIBUTES]
        if any(addresses) and not addresses[0].endswith(("://", ":memory:", "%3Amemory%3A")):
            return repr(addresses)
    return None


def connection_parameters(view: Callable[..., Any]) -> Iterator[str]:
    """The parameters that are sure to be given a connection, going by annotations."""
    if hasattr(view, "__wrapped__"):  # The decorator below may be the one that supplies them.
        return
    for name, parameter in inspect.signature(view).parameters.items():
        cls, notes = _resolved(parameter.annotation, view)
        dependencies = [
            each.dependency for each in (*notes, parameter.default) if hasattr(each, "dependency")
        ]
        if cls is Parameter.empty and dependencies:
            cls = _result_of(dependencies[0])
        is_given = dependencies or parameter.default is Parameter.empty
        if is_given and isinstance(cls, type) and is_connection(cls) and not hasattr(cls, "__cache_key__"):
            yield name


def _result_of(dependency: Any) -> Any:
    function = inspect.unwrap(dependency)
    cls, _ = _resolved(getattr(function, "__annotations__", {}).get("return"), function)
    yields = inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)
    return next(iter(get_args(cls)), None) if yields else cls


def _resolved(annotation: Any, function: Any) -> tuple[Any, tuple[Any, ...]]:
    """An annotation's type, and what `Annotated` adds to it."""
    if isinstance(annotation, str):
        try:
            annotation = eval(annotation, getattr(function, "__globals__", {}))
        except Exception:  # It names something that only a type checker imports.
            return None, ()
    if type(annotation).__name__ == "TypeAliasType":
        annotation = annotation.__value__
    if get_origin(annotation) is Annotated:
        return annotation.__origin__, annotation.__metadata__
    return annotation, ()
