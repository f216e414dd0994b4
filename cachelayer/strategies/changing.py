"""Changing a key's value atomically: read it, and swap in the new one unless another caller came between."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from cachelayer.backend import Found, Write
from cachelayer.core.codec import Unreadable
from cachelayer.core.deferred import held_for
from cachelayer.core.engine import Engine
from cachelayer.core.invalidation import apply_own
from cachelayer.core.local import UNLOGGED
from cachelayer.core.runtime import Runtime
from cachelayer.errors import BackendUnavailable, UncacheableValue
from cachelayer.strategies.by_key import call_for, local_key

MISSING, LEAVE, KEEP_VALUE, DELETE = object(), object(), object(), object()
KEEP_LIFE = 0


async def change(
    engine: Engine, runtime: Runtime, key: object, how: Callable[[Any], Any], life: float
) -> tuple[Any, Any]:
    """`how` gets the value or `MISSING`, and gives a value, `LEAVE`, `KEEP_VALUE` or `DELETE`. Return both.

    Raises `BackendUnavailable`, since nothing is atomic without the server.
    """
    call, store, position = call_for(engine, local_key(key)), runtime.store, None
    if not engine.follower.ready.is_set:
        await engine.warm_up(runtime)
    try:
        while position is None:
            await engine.link.clear_the_way(runtime)
            found = await store.claim(
                call, engine.follower.leases.new_owner(), 0, 0, True
            )  # Never a replica.
            old, stored, names = MISSING, None, call.names
            if isinstance(found, Found) and found.names[0] == call.key:
                stored = bytes(found.payload)
                with suppress(Unreadable):
                    old, names = engine.codec.decode(stored, call), found.names
            if (new := how(old)) is LEAVE:
                return old, new
            payload = stored if new is KEEP_VALUE else None
            if new is not KEEP_VALUE and new is not DELETE:
                payload = engine.codec.encode(new, call, "the caller")
            if payload and len(payload) > engine.backend.max_value_bytes:
                raise UncacheableValue(f"the value takes {len(payload)} bytes, more than the server allows")
            is_derived = new is KEEP_VALUE or life == KEEP_LIFE  # Then it keeps its tags and dependencies.
            slot = replace(call, names=names) if is_derived else call
            position = await store.swap(Write(slot, payload, life, None), stored)
    except BackendUnavailable as error:
        engine.link.failed(error)
        engine.follower.invalidate_here([call.key], UNLOGGED)  # The swap may have happened.
        raise BackendUnavailable(*error.args) from None
    apply_own(engine, [call.key], position, keeps_value=new is KEEP_VALUE)
    if new is DELETE and (
        held := held_for(engine)
    ):  # Until the commit, a load may cache the old value again.
        held.hold([call.key], False)
    return old, new
