"""Every error that cachelayer raises."""


class CacheError(Exception):
    """The base of all cachelayer errors."""


class ConfigError(CacheError, ValueError):
    """A URL, option, duration, tag or decorated function can't be used as given."""


class UncacheableArgument(CacheError, TypeError):
    """An argument can't be made part of a key."""


class UncacheableValue(CacheError, TypeError):
    """A value can't be stored and read back as it is."""


class BackendUnavailable(CacheError):
    """The server can't be reached, or refused the operation."""


class LoadTimeout(CacheError, TimeoutError):
    """Another caller's load of the same key took longer than `load_timeout`."""
