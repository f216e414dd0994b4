"""Invalidations and overwrites: to the server first, and then, whatever it said, to this process."""

from collections.abc import Sequence

from cachelayer.backend import Write
from cachelayer.core.calls import Call
from cachelayer.core.deferred import held_for
from cachelayer.core.engine import Engine
from cachelayer.core.flights import Outcome
from cachelayer.core.link import BATCH, FENCE
from cachelayer.core.local import UNLOGGED, UNVOUCHED, Entry
from cachelayer.core.runtime import Runtime
from cachelayer.errors import BackendUnavailable

_WRITES_PER_TRIP = 200
_LONGEST_POLL = 0.02


async def invalidate(engine: Engine, runtime: Runtime, names: Sequence[bytes], wait: bool = False) -> bool:
    """Return whether the server took the invalidation."""
    if held := held_for(engine):
        held.hold(names, wait)
        return True
    if not names:
        return True
    link, store, done = engine.link, runtime.store, 0
    try:
        if link.down or link.undelivered:
            await link.clear_the_way(store, insist=wait)
        while batch := names[done : done + BATCH]:
            position = await store.invalidate(batch, wait and done + BATCH >= len(names))
            engine.follower.invalidate_here(batch, position)
            done += BATCH
        pause = 0.0001
        while wait and not await store.confirmed(position):
            await runtime.sleep(pause)
            pause = min(2 * pause, _LONGEST_POLL)
    except BackendUnavailable as error:
        link.failed(error)
        if wait:
            raise BackendUnavailable(
                f"the invalidation holds in this process, but isn't confirmed: {error}"
            ) from None
        return False
    finally:
        if done < len(names):  # A cancelled call too: its command may or may not have been sent.
            _postpone(engine, names[done:])
    return True


async def overwrite(
    engine: Engine, runtime: Runtime, writes: Sequence[tuple[Call, Outcome, Write]], mark: int | None = None
) -> bool:
    """Replace entries in both tiers, and return whether the server took them.

    `mark` is the local tier's, from before the values were computed, if they can be out of date.
    """
    link, local, done, fence = engine.link, engine.local, 0, []
    if held := held_for(engine):
        held.note_written(call.key for call, _, _ in writes)
    try:
        if not engine.follower.ready.is_set:
            await engine.warm_up(runtime)
        while batch := writes[done : done + _WRITES_PER_TRIP]:
            sent_mark, sent = local.mark, engine.clock()
            if link.down or link.undelivered:
                await link.clear_the_way(runtime.store)
            fence = [FENCE + engine.follower.leases.new_owner()]
            answers = await runtime.store.replace([write for _, _, write in batch], fence[0])
            for (call, outcome, write), (position, sound) in zip(batch, answers, strict=True):
                engine.follower.invalidate_here([call.key], position)
                if sound and write.ttl and local.enabled:
                    size = len(outcome.payload)
                    local.admit(
                        call, outcome.value, size, outcome.names, sent + write.ttl, sent_mark, position
                    )
            done, fence = done + len(batch), []
        return True
    except BackendUnavailable as error:
        link.failed(error)
    finally:
        current = [w for w in writes[done:] if mark is None or not local.invalidated_since(mark, w[1].names)]
        if done < len(writes):
            _postpone(engine, fence + [call.key for call, _, _ in writes[done:]])
    for call, outcome, write in current:
        if write.ttl:
            keep_unvouched(engine, call, outcome, write.ttl, local.mark)
    return False


def keep_unvouched(engine: Engine, call: Call, outcome: Outcome, ttl: float, mark: int) -> Entry | None:
    """Keep a value that the server hasn't seen, for a short while, in this process alone."""
    if not engine.local.enabled:
        return None
    settings = engine.settings
    longest = settings.outage_ttl if settings.outage_ttl and engine.link.down else settings.max_staleness
    until = engine.clock() + min(ttl, longest)
    return engine.local.admit(
        call, outcome.value, len(outcome.payload), (*outcome.names, UNVOUCHED), until, mark
    )


def _postpone(engine: Engine, names: Sequence[bytes]) -> None:
    engine.link.postpone(names)
    engine.follower.invalidate_here(names, UNLOGGED)
    engine.follower.start()
