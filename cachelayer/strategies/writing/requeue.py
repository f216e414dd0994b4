"""Puts back in the queue the dead letters that another release couldn't read, if this release can."""

from math import inf

from cachelayer.backend.journal import Status
from cachelayer.serialization.codec import Codec
from cachelayer.strategies.writing import records
from cachelayer.strategies.writing.saver import RETRY_AFTER, Saver

_LETTERS_PER_SCAN = 1000
_SCAN_WHEN_CHANGED, _SCAN_ANYWAY = 1.0, 60.0


class Requeuer:
    def __init__(self, saver: Saver, codec: Codec) -> None:
        self._saver, self._codec = saver, codec
        self._scanned_at = -inf
        self.letters_seen = 0
        """How many dead letters there were when it last found none to requeue."""
        self.last_requeued_id = -1

    async def requeue_readable(self, status: Status, now: float, is_urgent: bool) -> bool:
        """Scan the dead letters, if that is due. Return whether any were requeued."""
        saver, journal = self._saver, self._saver.journal
        if not status.dead:
            self.letters_seen = 0
            return False
        soon = RETRY_AFTER if is_urgent else _SCAN_WHEN_CHANGED
        if now < self._scanned_at + (_SCAN_ANYWAY if status.dead == self.letters_seen else soon):
            return False
        self._scanned_at, letters = now, await journal.dead_letters(_LETTERS_PER_SCAN)
        keys = [letter.key for letter in letters if records.was_only_unreadable(self._codec, letter)]
        if not keys:
            self.letters_seen = status.dead
            return False
        self.letters_seen = -1
        # Become the flusher first, or the other release might get them again.
        if await saver.take(status.newest + 1, 1):
            await saver.settle((), False, ())
        await journal.remove_dead(keys, True)
        self._scanned_at, self.last_requeued_id = -inf, (await journal.status()).newest
        await saver.invalidate(keys)
        return True
