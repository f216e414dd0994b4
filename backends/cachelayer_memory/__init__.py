"""memory://: a shared tier inside this process. Caches with one URL, memory://<name>, share it."""

import os
from collections.abc import Callable
from weakref import WeakValueDictionary

from cachelayer.backend import Backend, Context, Message, Store
from cachelayer.errors import ConfigError
from cachelayer_memory.store import MemoryStore

_named: WeakValueDictionary[tuple[int, str, str], MemoryStore] = WeakValueDictionary()


class MemoryBackend(Backend):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        if context.address.path.strip("/") or context.address.password:
            raise ConfigError("a memory URL is memory:// or memory://<name>")
        # Beside a local tier, which holds the same values, it only has to catch what that one lets go.
        self._max_bytes = context.local_bytes // (3 if context.keeps_local_copies else 1)
        self.max_value_bytes = self._max_bytes // 2
        self._store: MemoryStore | None = None
        self._pid = 0

    def open(self, *, blocking: bool) -> Store:
        return self._this_process_store()

    def deliver_inline(self, listener: Callable[[Message], object]) -> bool:
        self._this_process_store().add_listener(listener)
        return True

    def _this_process_store(self) -> MemoryStore:
        """A forked child starts empty: no invalidation of its parent's could reach a copy."""
        if self._store is None or self._pid != os.getpid():
            self._pid, context = os.getpid(), self.context
            self._store = MemoryStore(self._max_bytes, context.clock)
            if context.address.hosts:
                self._store = _named.setdefault(
                    (self._pid, str(context.address), context.namespace), self._store
                )
        return self._store
