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
        self._store = MemoryStore(self._max_bytes, context.clock)
        if context.address.hosts:  # A name holds only in this process.
            name = os.getpid(), str(context.address), context.namespace
            self._store = _named.setdefault(name, self._store)

    def open(self, *, blocking: bool) -> Store:
        return self._store

    def deliver_inline(self, listener: Callable[[Message], object]) -> bool:
        self._store.add_listener(listener)
        return True
