"""Invalidations and overwrites: to the server first, and then, whatever it said, to this process."""

import time
from collections.abc import Callable, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from cachelayer.backend import FENCE, PartlyDelivered, Write
from cachelayer.core.calls import Call
from cachelayer.core.deferred import Held, held_for
from cachelayer.core.engine import Engine
from cachelayer.core.flights import Outcome
from cachelayer.core.link import BATCH
from cachelayer.core.loads import note_write, running
from cachelayer.core.local import UNLOGGED, UNVOUCHED, Entry
from cachelayer.core.runtime import Runtime
from cachelayer.core.unstored import note_refusal
from cachelayer.errors import BackendUnavailable

_WRITES_PER_TRIP = 200
_LONGEST_POLL = 0.02

Overwrite = tuple[Call, Outcome, Write]
Postponed = Callable[[Runtime], Coroutine[Any, Any, bool]]


async def invalidate(engine: Engine, runtime: Runtime, names: Sequence[bytes], wait: bool = False) -> bool:
    """Return whether the server took the invalidation."""
    if held := held_for(engine):
        held.hold(names, wait)
        return True
    return await invalidate_now(engine, runtime, names, wait)


@contextmanager
def postponing(engine: Engine, wait: bool, schedule: Callable[[Postponed], None]) -> Iterator[None]:
    """Hold a block's invalidations, and give `schedule` the way to send them."""
    held, failed = Held(engine, wait), True
    try:
        yield
        failed = False
    finally:
        if names := held.end(failed):
            schedule(lambda runtime: invalidate(engine, runtime, names, held.wait))


async def invalidate_now(
    engine: Engine, runtime: Runtime, names: Sequence[bytes], wait: bool = False
) -> bool:
    """`invalidate`, whether or not a `deferred` block is open."""
    link, store, done, failure = engine.link, runtime.store, 0, None
    if names:
        engine.reporter.note_invalidation(names)
    if names and not engine.follower.ready.is_set:
        engine.follower.start()  # Only its heartbeats notice a change of primary.
    try:
        if names and (link.down or link.undelivered):
            await (link.replay(store) if wait else link.clear_the_way(runtime))
        while batch := names[done : done + BATCH]:
            try:
                position = await store.invalidate(batch, wait and done + BATCH >= len(names))
            except PartlyDelivered as error:
                position, failure = UNLOGGED, BackendUnavailable(*error.args)
                _note_partial(engine, error)
            apply_own(engine, batch, position)
            done += BATCH
        if names and wait and not failure:
            await _confirm(runtime, position)
    except BackendUnavailable as error:
        link.failed(failure := error)
    finally:
        if done < len(names):  # A cancelled call too: its command may or may not have been sent.
            _postpone(engine, names[done:])
    if failure and wait:
        raise BackendUnavailable(f"the invalidation holds in this process, but isn't confirmed: {failure}")
    return failure is None


async def _confirm(runtime: Runtime, position: int) -> None:
    delivered, pause = time.monotonic(), 0.0001
    while not await runtime.store.confirmed(position, time.monotonic() - delivered):
        await runtime.sleep(pause)
        pause = min(2 * pause, _LONGEST_POLL)


async def overwrite(
    engine: Engine, runtime: Runtime, writes: Sequence[Overwrite], mark: int | None = None
) -> bool:
    """Replace entries in both tiers, and return whether the server took them.

    `mark` is the local tier's, from before the values were computed, if they can be out of date.
    """
    link, local, done, fence = engine.link, engine.local, 0, []
    unshared: list[Overwrite] = []
    if held := held_for(engine):
        held.note_written(call.key for call, _, _ in writes)
    try:
        if not engine.follower.ready.is_set:
            await engine.warm_up(runtime)
        while batch := writes[done : done + _WRITES_PER_TRIP]:
            if link.down or link.undelivered:
                await link.clear_the_way(runtime)
            fence = [FENCE + engine.follower.leases.new_owner()]
            try:
                await _replace(engine, runtime, batch, fence[0])
            except PartlyDelivered as error:
                _note_partial(engine, error)
                engine.follower.invalidate_here([call.key for call, _, _ in batch], UNLOGGED)
                unshared += batch
            done, fence = done + len(batch), []
    except BackendUnavailable as error:
        link.failed(error)
    finally:
        unshared += writes[done:]
        current = [w for w in unshared if mark is None or not local.invalidated_since(mark, w[1].names)]
        if done < len(writes):
            _postpone(engine, fence + [call.key for call, _, _ in writes[done:]])
    for call, outcome, _ in current:
        keep_unvouched(engine, call, outcome, local.mark)
    return not unshared


async def _replace(engine: Engine, runtime: Runtime, batch: Sequence[Overwrite], fence: bytes) -> None:
    local = engine.local
    mark, sent = local.mark, engine.clock()
    answers = await runtime.store.replace([write for _, _, write in batch], fence)
    for (call, outcome, write), (position, sound) in zip(batch, answers, strict=True):
        apply_own(engine, [call.key], position)
        if sound and write.ttl and local.enabled:
            until = sent + outcome.local_life
            size = len(outcome.payload)
            outcome.entry = local.admit(call, outcome.value, size, outcome.names, until, mark, position)
        if write.refusal:
            note_refusal(engine, call.source, write, outcome)


def apply_own(engine: Engine, names: Sequence[bytes], position: int, keeps_value: bool = False) -> None:
    """Apply in this process what the running code has just invalidated on the server."""
    engine.follower.invalidate_here(names, position)
    if running and position != UNLOGGED:
        note_write(engine.local, names, position, keeps_value)


def keep_unvouched(engine: Engine, call: Call, outcome: Outcome, mark: int) -> Entry | None:
    """Keep a value that the server hasn't seen, for a short while, in this process alone."""
    if not (outcome.ttl and engine.local.enabled):
        return None
    settings, now, ttl = engine.settings, engine.clock(), outcome.ttl
    if settings.outage_ttl and engine.link.down:
        until = now + min(ttl, settings.outage_ttl)
    else:
        until = min(now + ttl, now + settings.max_staleness, outcome.stale_at)
    names = (*outcome.names, UNVOUCHED)
    return engine.local.admit(call, outcome.value, len(outcome.payload), names, until, mark)


def _note_partial(engine: Engine, error: PartlyDelivered) -> None:
    engine.link.failed(error)
    engine.follower.start()  # Its heartbeats are what put a node back in use.


def _postpone(engine: Engine, names: Sequence[bytes]) -> None:
    engine.link.postpone(names)
    engine.follower.invalidate_here(names, UNLOGGED)
    engine.follower.start()
