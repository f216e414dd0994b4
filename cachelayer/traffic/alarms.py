"""One thread that calls things when they are due. Most locks are released before they need their own."""

import threading
import time
from collections.abc import Callable
from functools import partial
from math import inf

from cachelayer.runtime import process, threads

_IDLE = 1.0


class Alarms:
    def __init__(self) -> None:
        self._due: dict[Callable[[], None], float] = {}
        self._restart(True)
        process.on_restart(self._restart)

    def _restart(self, forked: bool) -> None:
        self._lock, self._sooner = threading.Lock(), threading.Event()
        self._wakes_at = inf
        """Infinite while there is no thread."""
        if forked:
            self._due = {}
        elif times := list(self._due.copy().values()):
            self._wake_at(min(times))

    def set(self, alarm: Callable[[], None], after: float) -> None:
        self._due[alarm] = at = time.monotonic() + after
        self._wake_at(at)

    def _wake_at(self, at: float) -> None:
        with self._lock:
            if self._wakes_at == inf:
                self._thread = threads.start(partial(self._ring, self._sooner), "cachelayer-lock")
            elif at < self._wakes_at:
                self._sooner.set()
            self._wakes_at = min(self._wakes_at, at)

    def cancel(self, alarm: Callable[[], None]) -> bool:
        """False if it has rung."""
        was_due = self._due.pop(alarm, None) is not None
        if was_due and process.is_uwsgi_master() and not self._due:
            self._sooner.set()
            self._thread.join(_IDLE)
        return was_due

    def _ring(self, sooner: threading.Event) -> None:
        sooner.wait(0.01)  # A lock that is taken in a loop would otherwise start a thread each time.
        # A restart leaves the work to a new thread.
        while sooner is self._sooner and not process.thread_predates_patch():
            for alarm, at in self._due.copy().items():
                if at <= time.monotonic() and self._due.pop(alarm, None) is not None:
                    alarm()
            with self._lock:
                if not (times := list(self._due.copy().values())):
                    self._wakes_at = inf
                    return
                self._wakes_at = wakes_at = min(*times, time.monotonic() + _IDLE)
                sooner.clear()
            sooner.wait(wakes_at - time.monotonic())


alarms = Alarms()
