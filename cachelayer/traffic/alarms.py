"""One thread that calls things when they are due. Most locks are released before they need their own."""

import os
import threading
import time
from collections.abc import Callable
from math import inf

_IDLE = 1.0


class Alarms:
    def __init__(self) -> None:
        self.begin_process()

    def begin_process(self) -> None:
        self._due: dict[Callable[[], None], float] = {}
        self._lock, self._sooner = threading.Lock(), threading.Event()
        self._wakes_at = inf
        """Infinite while there is no thread."""

    def set(self, alarm: Callable[[], None], after: float) -> None:
        self._due[alarm] = at = time.monotonic() + after
        with self._lock:
            if self._wakes_at == inf:
                threading.Thread(target=self._ring, name="cachelayer-lock", daemon=True).start()
            elif at < self._wakes_at:
                self._sooner.set()
            self._wakes_at = min(self._wakes_at, at)

    def cancel(self, alarm: Callable[[], None]) -> bool:
        """False if it has rung."""
        return self._due.pop(alarm, None) is not None

    def _ring(self) -> None:
        self._sooner.wait(0.01)  # A lock that is taken in a loop would otherwise start a thread each time.
        while True:
            for alarm, at in self._due.copy().items():
                if at <= time.monotonic() and self.cancel(alarm):
                    alarm()
            with self._lock:
                if not (times := list(self._due.copy().values())):
                    self._wakes_at = inf
                    return
                self._wakes_at = wakes_at = min(*times, time.monotonic() + _IDLE)
                self._sooner.clear()
            self._sooner.wait(wakes_at - time.monotonic())


alarms = Alarms()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=alarms.begin_process)
