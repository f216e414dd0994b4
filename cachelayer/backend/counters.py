"""The contract for counters."""

from abc import ABC, abstractmethod


def wrap_int64(number: int) -> int:
    """Wrap a number around, as a signed 64-bit integer does."""
    return (number + 2**63) % 2**64 - 2**63


class CounterStore(ABC):
    """Keeps signed 64-bit numbers. They never expire, and no invalidation touches them."""

    @abstractmethod
    async def add_to_counter(self, name: bytes, shards: int, amount: int) -> None:
        """Add to a counter atomically.

        Args:
            name: The counter's name.
            shards: Over how many nodes the additions may be spread. A single server ignores it.
            amount: What to add. It may be negative.
        """

    @abstractmethod
    async def counter_value(self, name: bytes) -> int:
        """Return the sum of all the counter's shards. A counter that was never used is 0."""

    @abstractmethod
    async def reset_counter(self, name: bytes) -> None:
        """Set the counter to 0."""

    async def why_counters_can_vanish(self) -> str | None:
        """If a server may evict counters, return a text that names the server and says how to stop it."""
        return None
