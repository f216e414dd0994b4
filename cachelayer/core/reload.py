"""Loads outside a flight, whose result replaces the stored value."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cachelayer.core.dependencies import last_sound_position
from cachelayer.core.engine import Engine
from cachelayer.core.invalidation import invalidate, overwrite
from cachelayer.core.loader import run_loader
from cachelayer.core.outcomes import to_write
from cachelayer.core.policy import Policy
from cachelayer.core.singleflight import Outcome
from cachelayer.errors import BackendUnavailable, Overloaded
from cachelayer.local.entries import Call
from cachelayer.runtime.load_context import DO_NOT_STORE, PRIVATE, Load, current_load, inherit
from cachelayer.runtime.runtimes import Runtime


async def reload(
    engine: Engine, runtime: Runtime, call: Call, policy: Policy, loader: Callable[[], Any]
) -> Any:
    """Load now, while readers go on getting the old value, and then replace it everywhere."""
    outcome, since, mark = await load_apart(engine, runtime, call, policy, loader, to_store=True)
    if outcome.error:
        inherit(outcome.names)
        raise runtime.raisable(outcome.error)
    if PRIVATE in outcome.names:  # It can't be stored, but the caller knows that the old value is wrong.
        await invalidate(engine, runtime, [call.key])
    elif DO_NOT_STORE not in outcome.names:  # As good as a failure, after which the old value stays.
        await replace_since(engine, runtime, call, outcome, policy, since, mark)
    inherit(outcome.names, outcome.is_verified and since is not None)
    return outcome.value


async def load_apart(
    engine: Engine, runtime: Runtime, call: Call, policy: Policy, loader: Callable[[], Any], to_store: bool
) -> tuple[Outcome, int | None, int]:
    """Load within the limits, but in no flight. Return the position and the mark from before, too."""
    local, permit = engine.local, engine.permit(runtime, policy, ())
    this = Load(call.source, local, parent=current_load(), permit=permit, refreshes=to_store)
    try:
        if permit and not permit.ask():
            await permit.wait(runtime, policy.load_timeout)
        if to_store:
            await engine.shared.warm_up(runtime)
        local.kept_marks[this] = mark = local.mark
        this.since = since = await position_now(engine, runtime) if to_store else None
        (outcome,) = await run_loader(engine, runtime, [call], policy, loader, this, False)
        if since is not None:
            with suppress(BackendUnavailable):  # The write that follows meets the same failure.
                async with engine.shared.session(runtime) as store:
                    since = await last_sound_position(engine, store, this, call, outcome.names, since, mark)
    except Overloaded:
        if permit:
            await permit.slow_down(runtime)
        raise
    finally:
        local.kept_marks.pop(this, None)
        if permit:
            permit.end()
    return outcome, since, mark


async def position_now(engine: Engine, runtime: Runtime) -> int | None:
    """The log's position, or None if the server can't be asked."""
    try:
        async with engine.shared.session(runtime) as store:
            return await store.position()
    except BackendUnavailable:
        return None


async def replace_since(
    engine: Engine,
    runtime: Runtime,
    call: Call,
    outcome: Outcome,
    policy: Policy,
    since: int | None,
    mark: int,
) -> bool:
    """Invalidate the key, and store a value that was true at `since` unless it has been invalidated."""
    if since is None and engine.local.invalidated_since(mark, outcome.names):
        outcome.ttl = 0
    # Position 0 is before every invalidation, so a load that the server didn't see begin is void.
    write = to_write(engine, call, outcome, policy, since or 0)
    return await overwrite(engine, runtime, [(call, outcome, write)], mark)
