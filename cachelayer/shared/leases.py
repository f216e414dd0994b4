"""The leases that this process holds, and their renewal."""

import os
import time
from collections.abc import Callable
from itertools import count

from cachelayer.backend import Slot, Store, run

LEASE_SECONDS = 2.5
_RENEW_AFTER = 0.4


def _never() -> bool:
    return False


class Leases:
    def __init__(self, inline_store: Store | None) -> None:
        """A store inside this process dies with it, so its leases need no renewal."""
        self.process = os.urandom(8).hex().encode()
        self._inline_store = inline_store
        self._numbers = count()
        self._held: dict[bytes, tuple[Slot, float, float, Callable[[], bool]]] = {}

    def new_owner(self) -> bytes:
        return b"%b.%d" % (self.process, next(self._numbers))

    def first_term(self, timeout: float) -> float:
        return timeout if self._inline_store or timeout < LEASE_SECONDS else LEASE_SECONDS

    def keep(self, owner: bytes, slot: Slot, timeout: float, is_stalled: Callable[[], bool] = _never) -> None:
        """Renew a lease until `forget`, for `timeout` at most, and only while its load can go on."""
        now = time.monotonic()
        self._held[owner] = slot, now + _RENEW_AFTER, now + timeout, is_stalled

    def forget(self, owner: bytes) -> None:
        self._held.pop(owner, None)

    def abandon(self, owner: bytes, slot: Slot, is_reachable: bool = True) -> None:
        """Have a lease released, for a caller that can't wait for the server. In an outage it runs out."""
        self.forget(owner)
        if self._inline_store:
            run(self._inline_store.renew([(slot, owner, 0)]))
        elif is_reachable:
            self._held[owner] = slot, 0, 0, _never

    def renew(self, store: Store) -> None:
        now = time.monotonic()
        due = []
        for owner, (slot, renew_from, deadline, is_stalled) in self._held.copy().items():
            if now >= deadline:
                self.forget(owner)
            if now >= renew_from and not is_stalled():
                due.append((slot, owner, max(0, min(LEASE_SECONDS, deadline - now))))
        if due:
            run(store.renew(due))
