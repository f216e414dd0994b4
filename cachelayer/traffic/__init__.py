"""Guards for what a cache can't absorb."""

from cachelayer.core.breaker import CircuitBreaker

__all__ = ["CircuitBreaker"]
