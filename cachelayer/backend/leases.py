"""The contract for leases, which let one process load an entry while the others wait."""

from abc import ABC, abstractmethod
from collections.abc import Coroutine, Sequence
from typing import Any, TypeVar

from cachelayer.backend.entries import Slot, Write
from cachelayer.backend.refusals import Refused
from cachelayer.backend.results import Busy, Found, Granted

T = TypeVar("T")

PASS_SECONDS = 5.0
"""The life of a pass marker. It says that the last result wasn't stored, so waiting for a load is useless."""


class LeaseStore(ABC):
    """The life of a load: `claim` the lease, `renew` it while the loader runs, and end with `fill_many`."""

    @abstractmethod
    async def claim(
        self, slot: Slot, owner: bytes, lease: float, timeout: float, look: bool
    ) -> Found | Granted | Busy:
        """Return the valid entry, or else take the lease, in one atomic step.

        An existing lease doesn't stand in the way if the same process holds it, or if one of the slot's
        names was invalidated after it was granted. Nobody is `Busy` while a pass marker stands.

        Args:
            slot: The entry to load.
            owner: Who takes the lease, as `<process>.<load>`.
            lease: For how many seconds. 0 only asks, and takes nothing.
            timeout: How long the load may take. Other claimants learn from `Busy` how much of it is left.
            look: False to ignore a valid entry, as a refresh does.
        """

    async def claim_many(
        self, slots: Sequence[tuple[Slot, bytes]], lease: float, timeout: float, look: bool
    ) -> Sequence[Found | Granted | Busy | Refused]:
        """`claim` each slot for its owner. If only one claim is refused, the refusal is its answer."""
        return [await _or_refusal(self.claim(slot, owner, lease, timeout, look)) for slot, owner in slots]

    @abstractmethod
    async def renew(self, leases: Sequence[tuple[Slot, bytes, float]]) -> None:
        """Set the life of each lease that its owner still holds.

        Args:
            leases: For each lease, its slot, its owner and its new life in seconds. 0 releases the lease.
        """

    @abstractmethod
    async def fill_many(self, writes: Sequence[tuple[Write, bytes]]) -> Sequence[int | Refused | None]:
        """Store each load's result unless it is void, and release the lease.

        A write that isn't void, but stores nothing, leaves a pass marker for `PASS_SECONDS`.

        Args:
            writes: Each result, with the owner of its lease.

        Returns:
            For each write, a position at which it was valid, None if it was void, or a refusal that
            concerns only that write.
        """


async def _or_refusal(operation: Coroutine[Any, Any, T]) -> T | Refused:
    try:
        return await operation
    except Refused as refusal:
        return refusal
