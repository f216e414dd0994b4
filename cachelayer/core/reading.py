"""The read flow. After a miss in the local tier, every read goes one way:

this process's flight -> the shared tier, or its lease -> the loader -> a guarded fill -> the local tier
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from cachelayer.backend import Busy, Found, Granted
from cachelayer.core.calls import Call, Policy
from cachelayer.core.codec import OtherRelease, Unreadable
from cachelayer.core.engine import Engine
from cachelayer.core.flights import Flight, Outcome, next_ticket
from cachelayer.core.hot_keys import SAMPLE_EVERY
from cachelayer.core.loading import load, load_alone
from cachelayer.core.loads import inherit, running
from cachelayer.core.runtime import Runtime, Signal
from cachelayer.errors import BackendUnavailable, LoadTimeout

_POLL_WITH_MESSAGES = 1.0
_POLL_WITHOUT = 0.05
_SERVER_CLOCK_STEP = 0.005  # So that a lease that ends with its timeout isn't mistaken for a death.


async def read(
    engine: Engine, runtime: Runtime, call: Call, policy: Policy, loader: Callable[[], Any]
) -> Any:
    """Return the call's value, loading it if nobody has."""
    arrived = next_ticket()
    loop, give_up = runtime.loop(), None
    while True:
        mine = Flight(call, loop, policy.load_timeout)
        flight = engine.flights.join(mine)
        if flight is mine:
            outcome = await _lead(engine, runtime, mine, call, policy, loader)
            break
        if flight.would_deadlock(loop):
            outcome = await look_up(engine, runtime, call) or await load_alone(runtime, call, loader)
            break
        give_up = give_up or mine.deadline
        while not (flight.is_set or flight.is_stalled()):
            if (left := min(give_up, flight.deadline) - time.monotonic()) <= 0:
                raise _timeout(call, policy)
            await runtime.wait(
                flight, left if flight.loop in (None, loop) else min(left, _POLL_WITH_MESSAGES)
            )
        if flight.outcome and arrived < flight.outcome.checked:
            call.source.coalesced += 1
            outcome = _own_copy(engine, call, flight.outcome)
            break
    if running:
        inherit(outcome.names, outcome.vouched)
    if outcome.error:
        raise runtime.raisable(outcome.error)
    return outcome.value


async def _lead(
    engine: Engine, runtime: Runtime, flight: Flight, call: Call, policy: Policy, loader: Callable[[], Any]
) -> Outcome:
    """Find the value for the whole flight, and end the flight on every way out."""
    flights, source, outcome, reachable, leading = engine.flights, call.source, None, True, True
    try:
        # The last flight may have ended since this caller missed the local tier.
        if call.local_key in source.table and (entry := engine.local.hit(source, call.local_key)):
            return Outcome(entry.take(), entry.names, 0)
        # A claim returns a hit too. It costs more than a read, but saves a miss one round trip.
        if not source.missed_last:
            try:
                outcome = await _fetch(engine, runtime, call)
            except BackendUnavailable as error:
                engine.link.failed(error)
                reachable = False
            except Unreadable:
                pass
            if outcome:
                return outcome
        flow = _claim_and_load(engine, runtime, flight, call, policy, loader, reachable)
        if policy.borrows:
            return await flow
        leading = False
        return await runtime.detach(flow, partial(flights.end, flight))
    finally:
        if leading:
            flights.end(flight, outcome)


async def _claim_and_load(
    engine: Engine,
    runtime: Runtime,
    flight: Flight,
    call: Call,
    policy: Policy,
    loader: Callable[[], Any],
    reachable: bool,
) -> Outcome:
    leases = engine.follower.leases
    owner = leases.new_owner()
    slot, answer = call, None
    try:
        if reachable:
            slot, answer = await _claim(engine, runtime, flight, call, policy, owner)
        if isinstance(answer, Outcome):
            outcome = answer
        else:
            call.source.missed_last = True
            outcome = await load(engine, runtime, flight, slot, policy, loader, owner, answer)
    except BaseException:
        if reachable and not engine.link.down:
            leases.abandon(owner, slot)
        raise
    engine.flights.end(flight, outcome)
    return outcome


async def _claim(
    engine: Engine, runtime: Runtime, flight: Flight, call: Call, policy: Policy, owner: bytes
) -> tuple[Call, Outcome | Granted | None]:
    """Wait for the value or for the lease. None means that the server can't give either."""
    link, store, timeout = engine.link, runtime.store, policy.load_timeout
    slot, look, waited, give_up = call, True, False, flight.deadline
    if not engine.follower.ready.is_set:
        await engine.warm_up(runtime)
    while True:
        flight.retry = retry = Signal()
        ticket, mark, sent, began = next_ticket(), engine.local.mark, engine.clock(), time.monotonic()
        try:
            if link.down or link.undelivered:
                await link.clear_the_way(runtime)
            answer = await store.claim(slot, owner, engine.follower.leases.first_term(timeout), timeout, look)
        except BackendUnavailable as error:
            link.failed(error)
            return slot, None
        if isinstance(answer, Granted):
            flight.claimed = ticket
            return slot, answer
        if isinstance(answer, Busy):
            look = waited = True
            flight.deadline = min(give_up, began + answer.timeout_left)
            poll = _POLL_WITH_MESSAGES if engine.follower.hears_messages else _POLL_WITHOUT
            await runtime.wait(retry, min(answer.ask_again_in, poll, flight.deadline - began))
            if time.monotonic() >= flight.deadline - _SERVER_CLOCK_STEP:
                return slot, Outcome(None, call.names, next_ticket(), error=_timeout(call, policy))
            continue
        try:
            return slot, _accept(engine, slot, answer, ticket, mark, sent, waited)
        except OtherRelease as other:
            look = slot is call
            slot = _beside(call, other) if look else slot
        except Unreadable:
            look = False


async def look_up(engine: Engine, runtime: Runtime, call: Call) -> Outcome | None:
    """Read the shared tier without loading. Every failure is a miss."""
    try:
        try:
            return await _fetch(engine, runtime, call)
        except OtherRelease as other:
            return await _fetch(engine, runtime, _beside(call, other))
    except BackendUnavailable as error:
        engine.link.failed(error)
    except Unreadable:
        pass
    return None


async def look_up_many(engine: Engine, runtime: Runtime, calls: list[Call]) -> list[Outcome | None]:
    if not engine.follower.ready.is_set:
        await engine.warm_up(runtime)
    ticket, mark, sent = next_ticket(), engine.local.mark, engine.clock()
    try:
        await engine.link.clear_the_way(runtime)
        answers = await runtime.store.read_many(calls)
    except BackendUnavailable as error:
        engine.link.failed(error)
        return [None] * len(calls)
    outcomes: list[Outcome | None] = []
    for call, found in zip(calls, answers, strict=True):
        try:
            outcomes.append(_accept(engine, call, found, ticket, mark, sent) if found else None)
        except Unreadable:
            outcomes.append(await look_up(engine, runtime, call))
    return outcomes


async def _fetch(engine: Engine, runtime: Runtime, call: Call) -> Outcome | None:
    if not engine.follower.ready.is_set:
        await engine.warm_up(runtime)
    ticket, mark, sent, link = next_ticket(), engine.local.mark, engine.clock(), engine.link
    if link.down or link.undelivered:
        await link.clear_the_way(runtime)
    found = await runtime.store.read(call)
    return _accept(engine, call, found, ticket, mark, sent) if found else None


def _accept(
    engine: Engine, call: Call, found: Found, ticket: int, mark: int, sent: float, waited: bool = False
) -> Outcome:
    """Decode a shared hit, and keep it locally. The ticket, mark and time are from before the read."""
    source, payload, entry = call.source, found.payload, None
    value = engine.codec.decode(payload, call)
    source.missed_last = False
    if waited:
        source.coalesced += 1
    else:
        source.shared_hits += 1
        if source.shared_hits % SAMPLE_EVERY == 0:
            engine.hot_keys.sample(call.key)
    if engine.local.enabled:
        entry = engine.local.admit(call, value, len(payload), found.names, sent + found.ttl, mark)
    return Outcome(value, found.names, ticket, payload, entry)


def _beside(call: Call, other: OtherRelease) -> Call:
    """Where this release keeps its value while another release's is in the usual place."""
    return replace(call, variant=call.variant + other.variant)


def _own_copy(engine: Engine, call: Call, shared: Outcome) -> Outcome:
    entry = shared.entry
    if shared.error or not call.source.copy:
        return shared
    if entry and entry.source is call.source:
        entry.hits_honoured = -1  # Wanted by more than one caller, so not a one-time key.
        return Outcome(entry.take(), shared.names, shared.checked, vouched=shared.vouched)
    return Outcome(
        engine.codec.decode(shared.payload, call), shared.names, shared.checked, vouched=shared.vouched
    )


def _timeout(slot: Call, policy: Policy) -> LoadTimeout:
    what = slot.source.name or "get_or_load"
    return LoadTimeout(
        f"another caller's load in {what} has run past load_timeout ({policy.load_timeout:g} s)"
    )
