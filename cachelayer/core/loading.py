"""Running a loader, and storing what it returns unless an invalidation came in between."""

import time
from collections.abc import Callable
from typing import Any

from cachelayer.backend import Granted, Raised, Slot, Write
from cachelayer.core.calls import Call, Policy
from cachelayer.core.engine import Engine
from cachelayer.core.flights import Flight, Outcome, next_ticket
from cachelayer.core.invalidation import keep_unvouched, overwrite
from cachelayer.core.loads import Load, current, current_load, inherit, running
from cachelayer.core.local import UNVOUCHED
from cachelayer.core.names import MAX_TAGS
from cachelayer.core.runtime import Runtime
from cachelayer.errors import BackendUnavailable, UncacheableValue


async def load(
    engine: Engine,
    runtime: Runtime,
    flight: Flight,
    call: Call,
    policy: Policy,
    loader: Callable[[], Any],
    owner: bytes,
    lease: Granted | None,
) -> Outcome:
    """Load for a flight: under a lease, or without one if the server is out of reach."""
    local, leases = engine.local, engine.follower.leases
    since = lease.since if lease else None
    began, mark = flight.claimed if lease else next_ticket(), local.mark
    flight.retry, flight.since, flight.deadline = None, since or 0, time.monotonic() + policy.load_timeout
    if lease:
        leases.keep(owner, call, policy.load_timeout, flight.is_stalled)
    outcome, ttl = await _produce(engine, runtime, call, policy, loader, since, flight)
    outcome.checked = began
    if lease:
        leases.forget(owner)
        checked, fill_mark, sent = next_ticket(), local.mark, engine.clock()
        try:
            await engine.link.clear_the_way(runtime)
            if outcome.error and not isinstance(outcome.error, UncacheableValue):
                await runtime.store.renew([(call, owner, 0)])
                position: int | None = since
            else:
                position = await runtime.store.fill(_write(engine, call, outcome, ttl, since), owner)
        except BackendUnavailable as error:
            engine.link.failed(error)
            leases.abandon(owner, call)
        else:
            if position is not None:
                outcome.checked = checked
                if ttl and local.enabled:
                    outcome.entry = local.admit(
                        call,
                        outcome.value,
                        len(outcome.payload),
                        outcome.names,
                        sent + ttl,
                        fill_mark,
                        position,
                    )
            return outcome
    # With no server to ask, what this process has heard is all there is to go by.
    outcome.vouched = False
    checked = next_ticket()
    if not local.invalidated_since(mark, outcome.names):
        outcome.checked = checked
        outcome.entry = keep_unvouched(engine, call, outcome, ttl, mark)
    return outcome


async def reload(
    engine: Engine, runtime: Runtime, call: Call, policy: Policy, loader: Callable[[], Any]
) -> Any:
    """Load now, while readers go on getting the old value, and then replace it everywhere."""
    since = None
    if not engine.follower.ready.is_set:
        await engine.warm_up(runtime)
    try:
        await engine.link.clear_the_way(runtime)
        since = await runtime.store.position()
    except BackendUnavailable as error:
        engine.link.failed(error)
    mark = engine.local.mark
    outcome, ttl = await _produce(engine, runtime, call, policy, loader, since, None)
    if outcome.error:
        raise runtime.raisable(outcome.error)
    if since is None and engine.local.invalidated_since(mark, outcome.names):
        ttl = 0
    # Position 0 is before every invalidation, so a load that the server didn't see begin is void.
    write = _write(engine, call, outcome, ttl, since or 0)
    await overwrite(engine, runtime, [(call, outcome, write)], mark)
    inherit(outcome.names, outcome.vouched and since is not None)
    return outcome.value


async def load_alone(runtime: Runtime, call: Call, loader: Callable[[], Any]) -> Outcome:
    """Just call the loader, for a caller that can't wait for the key's flight."""
    call.source.loads += 1
    return Outcome(await runtime.call(loader), call.names, 0)


async def _produce(
    engine: Engine,
    runtime: Runtime,
    call: Call,
    policy: Policy,
    loader: Callable[[], Any],
    since: int | None,
    flight: Flight | None,
) -> tuple[Outcome, float]:
    """Run the loader and encode its result. The TTL is 0 if the result mustn't be kept."""
    source = call.source
    source.loads += 1
    this = Load(engine.local, since, set(), current_load(), flight)
    outcome, ttl = Outcome(None, call.names, 0), 0.0
    running.add(this)
    token = current.set(this)
    try:
        outcome.value = value = await runtime.call(loader)
        outcome.payload = engine.codec.encode(value, call, source.name or "the loader")
        if policy.when is None or policy.when(value):
            ttl = policy.seconds(value)
    except (Exception, Raised) as error:
        source.errors += 1
        outcome.error = error.args[0] if isinstance(error, Raised) else error
    finally:
        running.discard(this)
        try:  # noqa: SIM105
            current.reset(token)
        except ValueError:  # Its loop was closed under it, and the collector is ending it.
            pass
    outcome.stale_at = this.stale_at
    if this.parent:
        this.parent.stale_at = min(this.parent.stale_at, this.stale_at)
    if this.inherited:
        outcome.names += tuple(this.inherited.difference(call.names, [UNVOUCHED]))
        if len(outcome.names) > MAX_TAGS + 3:
            engine.link.warn("not caching a result on %s: %s gathered over %d tags", source.name, MAX_TAGS)
            ttl = 0
    if this.tainted and since is not None:
        outcome.vouched, ttl = False, 0
    return outcome, ttl


def _write(engine: Engine, call: Call, outcome: Outcome, ttl: float, since: int | None) -> Write:
    fits = ttl and len(outcome.payload) <= engine.backend.max_value_bytes
    return Write(
        Slot(call.key, call.variant, outcome.names, call.shards),
        bytes(outcome.payload) if fits else None,
        ttl,
        since,
    )
