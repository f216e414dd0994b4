"""The read flow. After a miss in the local tier, every read goes one way:

this process's flight -> the shared tier, or its lease -> the loader -> a guarded fill -> the local tier
"""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from cachelayer.backend import Busy, Found, Granted
from cachelayer.core.admission import Turn
from cachelayer.core.aging import AgingCall
from cachelayer.core.calls import Call, Policy
from cachelayer.core.codec import OtherRelease, Unreadable
from cachelayer.core.engine import Engine
from cachelayer.core.flights import Flight, Outcome, next_ticket
from cachelayer.core.hot_keys import SAMPLE_EVERY
from cachelayer.core.link import BATCH
from cachelayer.core.loading import Claim, load, load_alone, release
from cachelayer.core.loads import current_load, inherit, running
from cachelayer.core.runtime import Runtime, Signal
from cachelayer.errors import BackendUnavailable, LoadTimeout, Overloaded

_POLL_WITH_MESSAGES = 1.0
_POLL_WITHOUT = 0.05
_SERVER_CLOCK_STEP = 0.005  # So that a lease that ends with its timeout isn't mistaken for a death.


class Declined(Exception):
    """A refresh would have had to wait."""


async def read(
    engine: Engine, runtime: Runtime, call: Call, policy: Policy, loader: Callable[[], Any]
) -> Any:
    """Return the call's value, loading it if nobody has."""
    return deliver(runtime, await obtain(engine, runtime, call, policy, loader))


def deliver(runtime: Runtime, outcome: Outcome) -> Any:
    if running:
        inherit(outcome.names, outcome.vouched)
    if outcome.error:
        raise runtime.raisable(outcome.error)
    return outcome.value


async def obtain(
    engine: Engine, runtime: Runtime, call: Call, policy: Policy, loader: Callable[[], Any]
) -> Outcome:
    arrived = next_ticket()
    loop, give_up = runtime.loop(), None
    while True:
        mine = Flight(call, loop, policy.load_timeout)
        flight = engine.flights.join(mine) if engine.is_on else mine
        if flight is mine:
            return await _lead(engine, runtime, mine, call, policy, loader)
        if not policy.waits:
            raise Declined
        if flight.would_deadlock(loop):
            return await look_up(engine, runtime, call) or await load_alone(runtime, call, loader)
        if running and (outer := current_load()):
            engine.admission.note_joiner(flight, outer)
        give_up = give_up or mine.deadline
        while not (flight.is_set or flight.is_stalled()):
            if (left := min(give_up, flight.deadline) - time.monotonic()) <= 0:
                return _timed_out(call, policy)
            await runtime.wait(
                flight, left if flight.loop in (None, loop) else min(left, _POLL_WITH_MESSAGES)
            )
        if flight.outcome and arrived < flight.outcome.checked:
            call.source.coalesced += 1
            return own_copy(engine, call, flight.outcome)


async def _lead(
    engine: Engine, runtime: Runtime, flight: Flight, call: Call, policy: Policy, loader: Callable[[], Any]
) -> Outcome:
    """Find the value for the whole flight, and end the flight on every way out."""
    flights, source, outcome, reachable, leading = engine.flights, call.source, None, True, True
    try:
        # The last flight may have ended since this caller missed the local tier.
        if (
            call.local_key in source.table
            and policy.waits
            and (entry := engine.local.hit(source, call.local_key))
        ):
            return Outcome(entry.take(), entry.names, 0)
        # A claim returns a hit too. It costs more than a read, but saves a miss one round trip.
        if not (source.missed_last or call.ages):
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
    leases, turn = engine.follower.leases, engine.turn(runtime, policy, (flight,))
    claim, outcome = Claim(flight, call, leases.new_owner(), None), None
    try:
        while True:
            if reachable and (outcome := await _claim(engine, runtime, claim, call, policy, turn)):
                break
            call.source.missed_last = True
            if not (turn or policy.breaker) or await may_load(engine, runtime, [claim], policy, turn):
                (outcome,) = await load(engine, runtime, [claim], policy, loader, turn)
                break
    except Overloaded as refusal:
        if not policy.waits:
            raise Declined from refusal
        outcome = Outcome(None, call.names, next_ticket(), error=refusal)
    except BaseException:
        leases.abandon(claim.owner, claim.call, reachable and not engine.link.down)
        raise
    finally:
        if turn:
            turn.end()
    assert outcome
    engine.flights.end(flight, outcome)
    return outcome


async def may_load(
    engine: Engine, runtime: Runtime, claims: list[Claim], policy: Policy, turn: Turn | None
) -> bool:
    """Pass the breaker and the limits, or raise `Overloaded`. False after a wait in the queue: claim anew.

    A queued load holds no lease, so a process that has room can do it instead.
    """
    try:
        if policy.breaker:
            policy.breaker.check()
        if turn is None or turn.ask(policy.waits):
            return True
    except Overloaded:
        await release(engine, runtime, claims)
        raise
    await release(engine, runtime, claims)
    await turn.wait(runtime, policy.load_timeout)
    return False


async def _claim(
    engine: Engine, runtime: Runtime, claim: Claim, call: Call, policy: Policy, turn: Turn | None
) -> Outcome | None:
    """Wait for the value. None means load it: with the lease, now in `claim`, or without a server."""
    link, flight, timeout = engine.link, claim.flight, policy.load_timeout
    wants_value, waited, give_up = True, False, flight.deadline
    claim.call, claim.lease, term = call, None, engine.follower.leases.first_term(timeout)
    if not engine.follower.ready.is_set:
        await engine.warm_up(runtime)
    while True:
        flight.retry = retry = Signal()
        ticket, mark, sent, began = next_ticket(), engine.local.mark, engine.clock(), time.monotonic()
        claim.mark = mark
        try:
            if link.down or link.undelivered:
                await link.clear_the_way(runtime)
            answer = await runtime.store.claim(claim.call, claim.owner, term, timeout, wants_value)
        except BackendUnavailable as error:
            link.failed(error)
            return None
        if isinstance(answer, Granted):
            flight.claimed, claim.lease = ticket, answer
            if wants_value or not call.ages:
                return None
            wants_value = True  # Another process may have ended its refresh between the look and the lease.
            continue
        if isinstance(answer, Busy):
            if not policy.waits:
                raise Declined
            if turn:
                turn.end()
            wants_value, waited, claim.lease = True, True, None
            flight.deadline = min(give_up, began + answer.timeout_left)
            poll = _POLL_WITH_MESSAGES if engine.follower.hears_messages else _POLL_WITHOUT
            await runtime.wait(retry, min(answer.ask_again_in, poll, flight.deadline - began))
            if time.monotonic() >= flight.deadline - _SERVER_CLOCK_STEP:
                return _timed_out(call, policy)
            continue
        try:
            outcome = accept(engine, claim.call, answer, ticket, mark, sent, waited)
        except Unreadable as why:
            if claim.lease:
                return None
            wants_value = False
            if isinstance(why, OtherRelease) and claim.call is call:
                claim.call, wants_value = beside(call, why), True
        else:
            if claim.lease:
                await release(engine, runtime, [claim])
            return outcome


async def look_up(engine: Engine, runtime: Runtime, call: Call) -> Outcome | None:
    """Read the shared tier without loading. Every failure is a miss."""
    try:
        try:
            return await _fetch(engine, runtime, call)
        except OtherRelease as other:
            return await _fetch(engine, runtime, beside(call, other))
    except BackendUnavailable as error:
        engine.link.failed(error)
    except Unreadable:
        pass
    return None


async def look_up_many(engine: Engine, runtime: Runtime, calls: list[Call]) -> list[Outcome | None]:
    outcomes: list[Outcome | None] = []
    for start in range(0, len(calls), BATCH):
        outcomes += await _look_up_in_one_trip(engine, runtime, calls[start : start + BATCH])
    return outcomes


async def _look_up_in_one_trip(engine: Engine, runtime: Runtime, calls: list[Call]) -> list[Outcome | None]:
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
            outcomes.append(accept(engine, call, found, ticket, mark, sent) if found else None)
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
    return accept(engine, call, found, ticket, mark, sent) if found else None


def accept(
    engine: Engine, call: Call, found: Found, ticket: int, mark: int, sent: float, waited: bool = False
) -> Outcome:
    """Decode a shared hit, and keep it locally. The ticket, mark and time are from before the read."""
    source, payload, life, entry, age = call.source, found.payload, found.ttl, None, None
    end = len(payload) - len(call.variant)
    if found.names[0] != call.key or payload[end:] != call.variant:  # The reply to another question.
        raise Unreadable
    if isinstance(call, AgingCall):
        payload, age = call.open(Found(payload[:end], found.names, life))
        life = age.local_life
    else:
        payload = payload[:end]
    value = engine.codec.decode(payload, call)
    if age and life <= 0:
        return Outcome(value, found.names, ticket, payload, age=age)
    source.missed_last = False
    if waited:
        source.coalesced += 1
    else:
        source.shared_hits += 1
        if source.shared_hits % SAMPLE_EVERY == 0:
            engine.hot_keys.sample(call.key)
    if engine.local.enabled:
        entry = engine.local.admit(call, value, len(payload), found.names, sent + life, mark)
    return Outcome(value, found.names, ticket, payload, entry, age=age)


def beside(call: Call, other: OtherRelease) -> Call:
    """Where this release keeps its value while another release's is in the usual place."""
    return replace(call, variant=call.variant + other.variant)


def own_copy(engine: Engine, call: Call, shared: Outcome) -> Outcome:
    entry = shared.entry
    if shared.error or not call.source.copy:
        return shared
    if entry and entry.source is call.source:
        entry.hits_honoured = -1  # Wanted by more than one caller, so not a one-time key.
        return Outcome(entry.take(), shared.names, shared.checked, vouched=shared.vouched)
    return Outcome(
        engine.codec.decode(shared.payload, call), shared.names, shared.checked, vouched=shared.vouched
    )


def _timed_out(call: Call, policy: Policy) -> Outcome:
    what = call.source.name or "get_or_load"
    problem = f"another caller's load in {what} has run past load_timeout ({policy.load_timeout:g} s)"
    return Outcome(None, call.names, next_ticket(), error=LoadTimeout(problem))
