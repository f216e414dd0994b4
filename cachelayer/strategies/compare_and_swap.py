"""Changing a key's value atomically: read it, and swap in the new one unless another caller came between."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from cachelayer.backend import Found, Write
from cachelayer.core.deferred import deferred_block
from cachelayer.core.engine import Engine
from cachelayer.core.invalidation import apply_own
from cachelayer.errors import BackendUnavailable, UncacheableValue
from cachelayer.local.tier import UNLOGGED
from cachelayer.runtime.runtimes import Runtime
from cachelayer.serialization.codec import Unreadable
from cachelayer.strategies.by_key import call_for, local_key

MISSING, LEAVE, KEEP_VALUE, DELETE = object(), object(), object(), object()
KEEP_LIFE = 0


async def compare_and_swap(
    engine: Engine, runtime: Runtime, key: object, how: Callable[[Any], Any], life: float
) -> tuple[Any, Any]:
    """`how` gets the value or `MISSING`, and gives a value, `LEAVE`, `KEEP_VALUE` or `DELETE`. Return both.

    Raises `BackendUnavailable`, since nothing is atomic without the server.
    """
    call, position = call_for(engine, local_key(key)), None
    try:
        async with engine.shared.session(runtime) as store:
            while position is None:
                # A claim without a lease only reads, and never from a replica.
                found = await store.claim(call, engine.shared.leases.new_owner(), 0, 0, True)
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
                    raise UncacheableValue(
                        f"the value takes {len(payload)} bytes, more than the server allows"
                    )
                is_derived = (
                    new is KEEP_VALUE or life == KEEP_LIFE
                )  # Then it keeps its tags and dependencies.
                slot = replace(call, names=names) if is_derived else call
                position = await store.swap(Write(slot, payload, life, None), stored)
    except BackendUnavailable:
        engine.shared.listener.invalidate_here({call.key: UNLOGGED})  # The swap may have happened.
        raise
    apply_own(engine, [call.key], position, keeps_value=new is KEEP_VALUE)
    if new is DELETE and (
        held := deferred_block(engine)
    ):  # Until the commit, a load may cache the old value again.
        held.hold([call.key], False)
    return old, new
