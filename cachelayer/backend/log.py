"""The contract for the invalidation log, which puts a namespace's invalidations in one order.

Each invalidation takes the next *position* in the log. A log that is lost starts again at an unrelated
position.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

from cachelayer.backend.messages import Changes


def reaches(position: int, other: int) -> bool:
    """Whether a position is at or after another, in the same log."""
    return 0 <= position - other < 2**32


class InvalidationLog(ABC):
    """Orders invalidations, and tells each process which ones it has missed."""

    @abstractmethod
    async def invalidate(self, names: Sequence[bytes], confirm: bool) -> int:
        """Invalidate `with_any_calls(names)`. No process may hear of it before it is in effect.

        Args:
            names: The names whose entries become invalid.
            confirm: The caller will wait with `confirmed`, so ask the processes to acknowledge at once.

        Returns:
            The position of the invalidation.
        """

    @abstractmethod
    async def position(self) -> int:
        """Return the log's latest position."""

    async def heartbeat(self, process: bytes, applied: int | None, trust: float) -> Changes:
        """Register a process, and return the invalidations that it has missed.

        Args:
            process: The id of the process.
            applied: The last position that the process has applied. None on its first heartbeat.
            trust: For how many seconds the process may now serve its local copies. 0 removes the process.
        """
        raise NotImplementedError("a backend that doesn't deliver inline needs heartbeats")

    async def changes_since(self, since: int) -> Changes:
        """Return the invalidations after a position, without registering a process."""
        return await self.heartbeat(b"nobody", since, 0)

    async def confirmed(self, position: int, waited: float) -> bool:
        """Return whether every process has applied an invalidation, or has stopped serving local copies.

        Args:
            position: The position of the invalidation.
            waited: How many seconds ago the invalidation was made.
        """
        return True

    async def invalidated_since(self, since: int, names: Sequence[bytes]) -> bool | None:
        """Return whether any of the names was invalidated after a position, or None if the log can't tell.

        Only `PartitionedStore` asks this.
        """
        return None
