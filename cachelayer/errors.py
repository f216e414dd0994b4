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


class Overloaded(CacheError):
    """The load wasn't run, to spare the origin. Trying again makes sense after `retry_after` seconds."""

    def __init__(self, message: str, retry_after: float = 1.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class CircuitOpen(Overloaded):
    """The origin has been failing, so its circuit breaker refuses calls."""


class LockTimeout(CacheError, TimeoutError):
    """Another held the lock for as long as the caller would wait."""


class LockLost(CacheError):
    """A lock ended before its holder released it, so another may have held it too."""


class FlushTimeout(CacheError, TimeoutError):
    """Some writes are still unsaved. They stay in the journal."""
