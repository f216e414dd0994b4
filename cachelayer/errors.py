"""Every error that cachelayer raises."""


class CacheError(Exception):
    """The base class of every error that cachelayer defines."""


class ConfigError(CacheError, ValueError):
    """A URL, option, duration, tag or decorated function can't be used as given."""


class UncacheableArgument(CacheError, TypeError):
    """An argument can't be made part of a key.

    Give its class a `__cache_key__` method, or use the decorator's `key` option.
    """


class UncacheableValue(CacheError, TypeError):
    """A value can't be stored and read back as it is.

    Convert it to plain data, or teach the cache its type with `register_type`.
    """


class BackendUnavailable(CacheError):
    """The server can't be reached, or it refused the operation.

    Only what needs the server raises it: `wait=True`, `close()`, counters, locks and `WriteBehind`.
    A cached function loads its result instead.
    """


class LoadTimeout(CacheError, TimeoutError):
    """Another caller's load of the same key took longer than `load_timeout`. That load goes on."""


class Overloaded(CacheError):
    """A load or a write was refused, to spare the origin.

    Attributes:
        retry_after (float): The seconds after which it makes sense to try again.
    """

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class CircuitOpen(Overloaded):
    """The origin has been failing, so its circuit breaker refuses calls."""


class LockTimeout(CacheError, TimeoutError):
    """Someone else held the lock for as long as the caller was willing to wait."""


class LockLost(CacheError):
    """A lock ended before its holder released it, so someone else may have held it too."""


class FlushTimeout(CacheError, TimeoutError):
    """`WriteBehind` couldn't save every write in time. The unsaved writes stay in the journal."""
