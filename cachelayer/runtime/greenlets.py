"""Under gevent our threads are greenlets, and a fork copies those. The copies must not take another step."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from cachelayer.runtime import process

_running: set[Any] = set()
_copies: set[Any] = set()
_other_tracer: Any = None


class _Forked(BaseException):
    """Ends a copy."""


def current() -> Any:
    """None unless threads are gevent's."""
    monkey = sys.modules.get("gevent.monkey")
    return sys.modules["gevent"].getcurrent() if monkey and monkey.is_module_patched("threading") else None


@contextmanager
def only_in_this_process() -> Iterator[None]:
    """Around all the work of a thread, whether it is real or green."""
    if (greenlet := current()) is None:
        yield
        if current():  # gevent has patched since. What this thread has started runs only while it lives.
            sys.modules["gevent"].wait()
        return
    _running.add(greenlet)
    try:
        with suppress(_Forked):
            yield
    finally:
        if greenlet not in _running:
            _trace_switches()
        _running.discard(greenlet)


@process.on_restart
def _end_copies(forked: bool) -> None:
    """A kill waits its turn, and a copy that woke before it would read a reply of the parent's."""
    global _other_tracer
    if forked and (copies := _running - {current()}):
        _running.difference_update(copies)
        _copies.update(copies)
        if (tracer := sys.modules["greenlet"].settrace(_on_switch)) is not _on_switch:
            _other_tracer = tracer
        for greenlet in copies:
            sys.modules["gevent"].kill(greenlet, _Forked)


def _on_switch(event: str, greenlets: tuple[Any, Any]) -> None:
    if _other_tracer:
        _other_tracer(event, greenlets)
    if (target := greenlets[1]) in _copies:
        _copies.remove(target)
        raise _Forked  # In the target, in place of the switch.


def _trace_switches() -> None:
    """greenlet removes a tracer that has raised."""
    if sys.modules["greenlet"].gettrace() in (None, _on_switch):
        sys.modules["greenlet"].settrace(_on_switch if _copies else _other_tracer)
