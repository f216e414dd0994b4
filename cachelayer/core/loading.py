"""Running a loader, and storing what it returns unless an invalidation came in between."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cachelayer.backend import Granted, Raised, Slot, Write
from cachelayer.core.admission import Turn
from cachelayer.core.aging import new_age, stamp
from cachelayer.core.calls import Call, Policy
from cachelayer.core.codec import compressed
from cachelayer.core.dependencies import dependencies, last_sound_position, most_dependencies
from cachelayer.core.engine import Engine
from cachelayer.core.flights import Flight, Outcome, next_ticket
from cachelayer.core.invalidation import keep_unvouched, overwrite
from cachelayer.core.link import BATCH
from cachelayer.core.loads import MAKESHIFT, UNKNOWN, Load, current, current_load, inherit, running
from cachelayer.core.runtime import Runtime
from cachelayer.core.unstored import note_refusal, note_unstored, within_limit
from cachelayer.errors import BackendUnavailable, UncacheableValue


@dataclass(slots=True)
class Claim:
    """A flight's right to load: under a lease, or without one if the server is out of reach."""

    flight: Flight
    call: Call
    owner: bytes
    lease: Granted | None
    mark: int = 0
    """The local tier's, from before the lease was asked for."""


Loaded = list[tuple[Claim, Outcome]]

_NAMES_PER_TRIP = 20_000
_FEW_NAMES = 100  # Every backend's log has room for these.


async def load(
    engine: Engine,
    runtime: Runtime,
    claims: Sequence[Claim],
    policy: Policy,
    loader: Callable[[], Any],
    turn: Turn | None,
    many: bool = False,
) -> list[Outcome]:
    """Run the loader once. If `many`, it returns a value for each claim."""
    local, leases = engine.local, engine.follower.leases
    unleased, mark, since, calls, flights = next_ticket(), local.mark, None, [], []
    for claim in claims:
        calls.append(claim.call)
        flights.append(flight := claim.flight)
        flight.retry, flight.since, flight.deadline = None, 0, time.monotonic() + policy.load_timeout
        if claim.lease:
            flight.since = since = claim.lease.since
            leases.keep(claim.owner, claim.call, policy.load_timeout, flight.is_stalled)
    this = Load(calls[0].source, local, since, set(), current_load(), flights, turn)
    leased: Loaded = []
    unjudged: Loaded = []
    local.kept_marks[this] = claims[0].mark
    try:
        outcomes = await _produce(engine, runtime, calls, policy, loader, this, many)
        for index, claim in enumerate(claims):
            outcomes[index].checked = claim.flight.claimed if claim.lease else unleased
            (leased if claim.lease else unjudged).append((claim, outcomes[index]))
        step = min(BATCH, _NAMES_PER_TRIP // len(outcomes[0].names) or 1)
        for start in range(0, len(leased), step):
            unjudged += await _fill(engine, runtime, leased[start : start + step], policy, this)
    finally:
        local.kept_marks.pop(this, None)
    # With no server to ask, what this process has heard is all there is to go by.
    for claim, outcome in unjudged:
        outcome.vouched, checked = False, next_ticket()
        if not local.invalidated_since(mark, outcome.names):
            outcome.note_checked(checked)
            outcome.entry = keep_unvouched(engine, claim.call, outcome, mark)
    return outcomes


async def _fill(engine: Engine, runtime: Runtime, loaded: Loaded, policy: Policy, this: Load) -> Loaded:
    """Store the results and end the leases. Return those that the server didn't judge."""
    local, leases = engine.local, engine.follower.leases
    unjudged: Loaded = []
    for claim, _ in loaded:
        leases.forget(claim.owner)
    checked, mark, sent = next_ticket(), local.mark, engine.clock()
    writes = [(_write(engine, c.call, o, policy, c.flight.since), c.owner) for c, o in loaded]
    positions: Sequence[int | BackendUnavailable | None]
    try:
        if engine.link.down or engine.link.undelivered:
            await engine.link.clear_the_way(runtime)
        if (error := loaded[0][1].error) and not isinstance(error, UncacheableValue):
            await runtime.store.renew([(claim.call, claim.owner, 0) for claim, _ in loaded])
            positions = [0] * len(loaded)
        else:
            for index, (claim, outcome) in enumerate(loaded):
                if claim.lease and (this.own_writes or mark - claim.mark > _FEW_NAMES):
                    writes[index][0].since = await last_sound_position(
                        engine, runtime, this, claim.call, outcome.names, claim.lease.since, claim.mark
                    )
            positions = await runtime.store.fill_many(writes)
    except BackendUnavailable as failure:
        positions = [failure] * len(loaded)
    for index, position in enumerate(positions):
        claim, outcome = loaded[index]
        if isinstance(position, BackendUnavailable):
            if not unjudged:
                engine.link.failed(position)
            leases.abandon(claim.owner, claim.call)
            unjudged.append((claim, outcome))
        elif position is not None:
            outcome.note_checked(checked)
            if outcome.ttl and local.enabled:
                size, until = len(outcome.payload), sent + outcome.local_life
                outcome.entry = local.admit(
                    claim.call, outcome.value, size, outcome.names, until, mark, position
                )
            if writes[index][0].refusal:
                note_refusal(engine, claim.call.source, writes[index][0], outcome)
    return unjudged


async def release(engine: Engine, runtime: Runtime, claims: Sequence[Claim]) -> None:
    """End the leases of loads that won't run now."""
    await end_leases(engine, runtime, [(claim.call, claim.owner) for claim in claims if claim.lease])


async def end_leases(engine: Engine, runtime: Runtime, held: Sequence[tuple[Slot, bytes]]) -> None:
    try:
        if held:
            await runtime.store.renew([(slot, owner, 0) for slot, owner in held])
    except BackendUnavailable as error:
        engine.link.failed(error)


async def reload(
    engine: Engine, runtime: Runtime, call: Call, policy: Policy, loader: Callable[[], Any]
) -> Any:
    """Load now, while readers go on getting the old value, and then replace it everywhere."""
    outcome, since, mark = await load_apart(engine, runtime, call, policy, loader, to_store=True)
    if outcome.error:
        inherit(outcome.names)
        raise runtime.raisable(outcome.error)
    if MAKESHIFT not in outcome.names:  # As good as a failure, after which the old value stays.
        await replace_since(engine, runtime, call, outcome, policy, since, mark)
    inherit(outcome.names, outcome.vouched and since is not None)
    return outcome.value


async def load_apart(
    engine: Engine, runtime: Runtime, call: Call, policy: Policy, loader: Callable[[], Any], to_store: bool
) -> tuple[Outcome, int | None, int]:
    """Load within the limits, but in no flight. Return the position and the mark from before, too."""
    local, turn = engine.local, engine.turn(runtime, policy, ())
    this = Load(call.source, local, None, set(), current_load(), (), turn, refreshes=to_store)
    try:
        if turn and not turn.ask():
            await turn.wait(runtime, policy.load_timeout)
        if to_store and not engine.follower.ready.is_set:
            await engine.warm_up(runtime)
        local.kept_marks[this] = mark = local.mark
        this.since = since = await position_now(engine, runtime) if to_store else None
        (outcome,) = await _produce(engine, runtime, [call], policy, loader, this, False)
        if since is not None:
            with suppress(BackendUnavailable):  # The write that follows meets the same failure.
                since = await last_sound_position(engine, runtime, this, call, outcome.names, since, mark)
    finally:
        local.kept_marks.pop(this, None)
        if turn:
            turn.end()
    return outcome, since, mark


async def position_now(engine: Engine, runtime: Runtime) -> int | None:
    """The log's position, or None if the server can't be asked."""
    if not engine.follower.ready.is_set:
        await engine.warm_up(runtime)
    try:
        await engine.link.clear_the_way(runtime)
        return await runtime.store.position()
    except BackendUnavailable as error:
        engine.link.failed(error)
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
    write = _write(engine, call, outcome, policy, since or 0)
    return await overwrite(engine, runtime, [(call, outcome, write)], mark)


async def load_alone(runtime: Runtime, call: Call, loader: Callable[[], Any]) -> Outcome:
    """Just call the loader, for a caller that can't wait for the key's flight."""
    call.source.loads += 1
    return Outcome(await runtime.call(loader), call.names, 0)


async def _produce(
    engine: Engine,
    runtime: Runtime,
    calls: Sequence[Call],
    policy: Policy,
    loader: Callable[[], Any],
    this: Load,
    many: bool,
) -> list[Outcome]:
    """Run the loader and encode its result. An outcome's TTL is 0 if it mustn't be kept."""
    source, outcomes, began = calls[0].source, [], engine.clock()
    this.refreshes |= policy.refreshes or bool(this.parent and this.parent.refreshes)
    running.add(this)
    token = current.set(this)
    try:
        if policy.breaker:
            with policy.breaker.guard(policy.catch):
                source.loads += 1
                result = await runtime.call(loader)
        else:
            source.loads += 1
            result = await runtime.call(loader)
        for index, call in enumerate(calls):
            value = result[index] if many else result
            payload = engine.codec.encode(value, call, source.name or "the loader")
            if source.compresses:
                payload = compressed(payload)
            outcomes.append(outcome := Outcome(value, call.names, 0, payload))
            if policy.when is None or policy.when(value):
                source.results += 1
                source.result_bytes += (size := len(payload))
                if size > source.largest_result:
                    source.largest_result = size
                outcome.ttl = engine.jittered(policy.seconds(value))
                if call.ages:
                    outcome.age = new_age(policy, outcome.ttl, engine.clock() - began)
    except (Exception, Raised) as error:
        source.errors += 1
        cause = error.args[0] if isinstance(error, Raised) else error
        asked = frozenset(call.local_key for call in calls) if many else frozenset()
        outcomes = [Outcome(None, call.names, 0, error=cause, failed_with=asked) for call in calls]
    finally:
        source.load_seconds += engine.clock() - began
        if this.turn:
            this.turn.end()
        running.discard(this)
        try:  # noqa: SIM105
            current.reset(token)
        except ValueError:  # Its loop was closed under it, and the collector is ending it.
            pass
    if this.parent:
        this.parent.stale_at = min(this.parent.stale_at, this.stale_at)
    for outcome in outcomes:
        outcome.stale_at = this.stale_at
        if this.tainted and this.since is not None:
            outcome.vouched, outcome.ttl = False, 0
    if this.inherited or this.missed:
        _add_dependencies(engine, this, calls, outcomes)
    return outcomes


def _add_dependencies(engine: Engine, this: Load, calls: Sequence[Call], outcomes: list[Outcome]) -> None:
    source, names, most = calls[0].source, dependencies(this, calls), most_dependencies(calls)
    if len(names) > most:
        names = {MAKESHIFT, UNKNOWN}  # Nothing that is built on it can be stored either.
        if any(outcome.ttl for outcome in outcomes):
            problem = "it depends on over %s tags and keys"
            note_unstored(engine, source, "too-many-dependencies", problem, f"{most:,}")
    elif this.has_changed_its_input and any(outcome.ttl for outcome in outcomes):
        note_unstored(engine, source, "changed-its-input", "it changed a key after using that key's value")
    for outcome in outcomes:
        outcome.names += tuple(names.difference(outcome.names))
        if MAKESHIFT in names:
            outcome.ttl = 0


def _write(engine: Engine, call: Call, outcome: Outcome, policy: Policy, since: int | None) -> Write:
    payload, life = bytes(outcome.payload), outcome.ttl
    if life and outcome.age:
        life += policy.grace
        payload = stamp(outcome.age, life) + payload
    slot = Slot(call.key, call.variant, outcome.names, call.shards)
    # The variant at its end, and the key among its names, prove to a reader whose value it is.
    return within_limit(engine, Write(slot, payload + call.variant if life else None, life, since))
