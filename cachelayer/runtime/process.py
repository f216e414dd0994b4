"""Notices when this process's threads, locks and connections have become useless, and has them made anew.

That happens after a fork, and when gevent patches the standard library. Python's fork hooks can't be relied
on, as uWSGI doesn't run them. So every way to a server calls `check` first.
"""

import os
import sys
import threading
from collections.abc import Callable
from types import MethodType
from weakref import WeakKeyDictionary

Restart = Callable[[bool], None]
"""Gets True after a fork: no other thread exists, and every connection is still the parent's. Gets False if
it is the same process, which only runs its threads in another way now."""


class _Life:
    """A stretch of time without a restart."""

    def __init__(self) -> None:
        self.pid, self.get_ident, self.is_uwsgi_master = os.getpid(), threading.get_ident, _is_uwsgi_master()
        self.lock, self.is_restarting = threading.RLock(), False

    def is_current(self) -> bool:
        return (
            self.pid == os.getpid()
            and self.get_ident is threading.get_ident
            # Without --master, the process that loaded the app goes on as the first worker.
            and (not self.is_uwsgi_master or _is_uwsgi_master())
        )


def _is_uwsgi_master() -> bool:
    uwsgi = sys.modules.get("uwsgi")
    if uwsgi is None or not hasattr(uwsgi, "worker_id"):
        return False
    return uwsgi.worker_id() == 0 and uwsgi.masterpid() in (0, os.getpid())


_life = _Life()
_next: dict[_Life, _Life] = {}
_registered: WeakKeyDictionary[object, tuple[Callable[..., None], _Life]] = WeakKeyDictionary()
"""By owner, in order: the way to restart it, and the life in which its state was made."""
after_each_restart: set[Callable[[], None]] = set()
"""These may use a server."""
_inherited: list[object] = []
_this_thread = threading.local()


def check() -> None:
    """Restart everything that is registered, if need be. Otherwise this costs one `getpid`."""
    life = _life  # The usual case is spelled out, since every operation comes this way.
    if life.pid != os.getpid() or life.get_ident is not threading.get_ident or life.is_uwsgi_master:
        _restart()


def _restart() -> None:
    global _life
    life = _life
    if life.is_current():
        return
    if life.pid == os.getpid() and thread_predates_patch():
        return
    while not life.is_current():  # No lock can be trusted yet, so threads agree on a successor this way.
        life = _next.setdefault(life, _Life())
    with life.lock:
        if life.is_restarting:
            return
        try:
            life.is_restarting = True
            for owner, (restart, made_in) in list(_registered.items()):
                if made_in is not life:
                    (restart if owner is restart else MethodType(restart, owner))(made_in.pid != life.pid)
                    _registered[owner] = restart, life
            _life = life  # Last: until then other threads wait above, and a failure is tried again.
            for callback in after_each_restart:
                callback()
        finally:
            life.is_restarting = False


def on_restart(restart: Restart) -> None:
    """Register a function, or one method of an object, which is held weakly. It must not use a server."""
    check()
    if isinstance(restart, MethodType):
        _registered[restart.__self__] = restart.__func__, _current_life()
    else:
        _registered[restart] = restart, _current_life()


def _current_life() -> _Life:
    """During a restart, the one that is beginning."""
    life = _life
    while life in _next:
        life = _next[life]
    return life


def note_own_thread() -> None:
    """Call first in each thread that cachelayer starts."""
    vars(_this_thread).setdefault("get_ident", threading.get_ident)


def thread_predates_patch() -> bool:
    """Whether this is a real thread of ours, among greenlets. What it made would be of no use to them."""
    return getattr(_this_thread, "get_ident", threading.get_ident) is not threading.get_ident


def is_uwsgi_master() -> bool:
    """Whether this process will be forked, at any moment, without Python's knowledge.

    It must then keep nothing that a child could use unchecked, such as local copies. And it must run no
    thread: the child would wait for ever for the GIL, if that thread held it.
    """
    return _current_life().is_uwsgi_master


def keep_inherited(thing: object) -> None:
    """Never finalise something of the parent's, as that would disturb the parent."""
    _inherited.append(thing)


def around_fork(before: Callable[[], None], after: Callable[[], None]) -> None:
    """For the forks that Python knows of. Both run in the parent: the child restarts."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=before, after_in_parent=after)


class Owner:
    """The process that made something. Takes no lock, so a finaliser may ask."""

    __slots__ = ("_pid",)

    def __init__(self) -> None:
        self._pid = os.getpid()

    def is_this_process(self) -> bool:
        return self._pid == os.getpid()


class Lock:
    """A lock that is free after a fork, and cooperative once gevent has patched. Taking it calls `check`."""

    def __init__(self) -> None:
        self._lock = self._taken = threading.Lock()
        on_restart(self._restart)

    def _restart(self, forked: bool) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        check()
        (lock := self._lock).acquire()
        self._taken = lock

    def __exit__(self, *_: object) -> None:
        self._taken.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=check)
