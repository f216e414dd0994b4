"""The threads that cachelayer starts. None of them goes on in a forked child."""

import atexit
import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from cachelayer.runtime import process

_greenlets: set[Any] = set()
_for_workers: list[tuple[Callable[[], None], Callable[[], None]]] = []


class _Forked(BaseException):
    """Ends a green thread in a child. Unlike a real thread, it was copied by the fork."""


def start(work: Callable[[], object], name: str) -> threading.Thread:
    """Start a daemon thread. Raises `RuntimeError` if there are too many, or the interpreter is exiting."""
    thread = threading.Thread(target=_run, args=(work,), name=name, daemon=True)
    thread.start()
    return thread


def _run(work: Callable[[], object]) -> None:
    process.note_own_thread()
    thread = threading.current_thread()
    if greenlet := _current_greenlet():
        _greenlets.add(greenlet)
    try:
        work()
    except _Forked:
        pass
    finally:
        _greenlets.discard(greenlet)
        # An ending thread deletes its entry, and fails loudly if a fork or gevent's patch has lost it.
        vars(threading).get("_active", {}).setdefault(threading.get_ident(), thread)


def _current_greenlet() -> Any:
    """None unless threads are gevent's."""
    monkey = sys.modules.get("gevent.monkey")
    return sys.modules["gevent"].getcurrent() if monkey and monkey.is_module_patched("threading") else None


def leave_to_workers(begin: Callable[[], None], discard: Callable[[], None]) -> None:
    """In a uWSGI master, have each worker call `begin`. Any other process calls `discard` when it exits."""
    _for_workers.append((begin, discard))
    atexit.register(discard)
    process.after_each_restart.add(_begin_in_worker)
    _hook_into_uwsgi()


def _begin_in_worker() -> None:
    while _for_workers and sys.modules["uwsgi"].worker_id():
        begin, discard = _for_workers.pop(0)
        atexit.unregister(discard)
        begin()


@cache
def _hook_into_uwsgi() -> None:
    """If the app replaces this hook, a worker begins at its first use of a cache instead."""
    uwsgi = sys.modules["uwsgi"]
    earlier = getattr(uwsgi, "post_fork_hook", None)

    def hook() -> None:
        if earlier:
            earlier()
        process.check()
        _begin_in_worker()  # With --py-call-uwsgi-fork-hooks, it restarted before it had its id.

    if "gevent" not in uwsgi.opt:  # It patches after the hook.
        vars(uwsgi)["post_fork_hook"] = hook


@process.on_restart
def _end_parents_greenlets(forked: bool) -> None:
    if forked:
        for greenlet in _greenlets - {_current_greenlet()}:
            sys.modules["gevent"].kill(greenlet, _Forked)
        _greenlets.clear()
