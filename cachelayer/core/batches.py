"""The read flow for many calls that one run of a loader can answer.

It takes the steps of `reading`, each for all the calls at once. It waits for others only when it holds no
flight or lease, so overlapping batches can't deadlock.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from inspect import isawaitable
from typing import Any

from cachelayer.backend import Busy, Found, Granted
from cachelayer.core.calls import Call, Policy, Source
from cachelayer.core.codec import OtherRelease, Unreadable
from cachelayer.core.engine import Engine
from cachelayer.core.flights import Flight, Outcome, next_ticket
from cachelayer.core.link import BATCH
from cachelayer.core.loading import Claim, load, load_alone
from cachelayer.core.loads import current_load
from cachelayer.core.reading import accept, beside, deliver, look_up_many, may_load, obtain, own_copy
from cachelayer.core.runtime import Runtime
from cachelayer.errors import BackendUnavailable

ManyLoader = Callable[[Sequence[Call]], Any]
"""Returns, or awaits, the calls' values in their order."""


class Batch:
    def __init__(self, engine: Engine, runtime: Runtime, policy: Policy, loader: ManyLoader) -> None:
        self._engine, self._runtime, self._policy, self._loader = engine, runtime, policy, loader
        self._arrived = next_ticket()
        self._values: dict[Hashable, Any] = {}
        self._asked: set[Hashable] = set()

    async def read(self, calls: list[Call]) -> dict[Hashable, Any]:
        """Return each call's value, by its local key."""
        engine, runtime = self._engine, self._runtime
        self._asked.update([call.local_key for call in calls])
        for call, outcome in zip(calls, await look_up_many(engine, runtime, calls), strict=True):
            if outcome:
                self._take(call, outcome)
        while calls := self._missing(calls):
            others = await self._load_unclaimed(calls)
            if (calls := self._missing(calls)) and _is_inside_a_load_of(calls[0].source):
                await self._load_alone(calls)
            elif calls:
                # Waiting for one is waiting for most: they tend to be in one other batch.
                first = calls[0]
                self._take(
                    first, await obtain(engine, runtime, first, self._policy, partial(self._load_one, first))
                )
            for call, flight in others:
                if (
                    call.local_key not in self._values
                    and flight.outcome
                    and self._arrived < flight.outcome.checked
                ):
                    call.source.coalesced += 1
                    self._take(call, own_copy(engine, call, flight.outcome))
        return self._values

    def _missing(self, calls: list[Call]) -> list[Call]:
        return [call for call in calls if call.local_key not in self._values]

    def _take(self, call: Call, outcome: Outcome) -> None:
        if outcome.failed_with <= self._asked:  # Or the error may be about an id that this batch lacks.
            self._values[call.local_key] = deliver(self._runtime, outcome)

    async def _load_alone(self, calls: list[Call]) -> None:
        """For a function that calls itself: the batch that it would wait for may be waiting for it."""
        values = (await load_alone(self._runtime, calls[0], partial(self._loader, calls))).value
        for call, value in zip(calls, values, strict=True):
            self._take(call, Outcome(value, call.names, 0))

    def _load_one(self, call: Call) -> Any:
        async def awaited() -> Any:
            return (await values)[0]

        values = self._loader([call])
        return awaited() if isawaitable(values) else values[0]

    async def _load_unclaimed(self, calls: list[Call]) -> list[tuple[Call, Flight]]:
        """Load what nobody else is loading. Return the calls that have another flight in this process."""
        engine, runtime, policy = self._engine, self._runtime, self._policy
        leases = engine.follower.leases
        claims, others = [], []
        for call in calls:
            mine = Flight(call, runtime.loop(), policy.load_timeout)
            if engine.is_on and (flight := engine.flights.join(mine)) is not mine:
                others.append((call, flight))
            elif entry := engine.local.hit(call.source, call.local_key):
                engine.flights.end(mine)
                self._values[call.local_key] = entry.take()
            else:
                claims.append(Claim(mine, call, leases.new_owner(), None))
        flights = [claim.flight for claim in claims]
        turn = engine.turn(runtime, policy, flights)
        try:
            while claims := await self._claim(claims):
                if await may_load(engine, runtime, claims, policy, turn):
                    loader = partial(self._loader, [claim.call for claim in claims])
                    outcomes = await load(engine, runtime, claims, policy, loader, turn, many=True)
                    loaded, claims = list(zip(claims, outcomes, strict=True)), []
                    for claim, outcome in loaded:
                        engine.flights.end(claim.flight, outcome)
                    for claim, outcome in loaded:
                        self._take(claim.call, outcome)
        except BaseException:
            for claim in claims:
                leases.abandon(claim.owner, claim.call, not engine.link.down)
            raise
        finally:
            if turn:
                turn.end()
            for flight in flights:
                engine.flights.end(flight)
        return others

    async def _claim(self, claims: list[Claim]) -> list[Claim]:
        """Return those to load now, and end the flights of the rest."""
        to_load: list[Claim] = []
        for start in range(0, len(claims), BATCH):
            to_load += await self._claim_some(claims[start : start + BATCH], look=True)
        return to_load

    async def _claim_some(self, claims: list[Claim], look: bool) -> list[Claim]:
        engine, timeout, leases = self._engine, self._policy.load_timeout, self._engine.follower.leases
        ticket, mark, sent = next_ticket(), engine.local.mark, engine.clock()
        answers: Sequence[Found | Granted | Busy | BackendUnavailable]
        try:
            await engine.link.clear_the_way(self._runtime)
            slots = [(claim.call, claim.owner) for claim in claims]
            answers = await self._runtime.store.claim_many(slots, leases.first_term(timeout), timeout, look)
        except BackendUnavailable as error:
            engine.link.failed(error)
            answers = [error] * len(claims)
        to_load: list[Claim] = []
        moved: list[Claim] = []
        unreadable: list[Claim] = []
        for claim, answer in zip(claims, answers, strict=True):
            claim.lease, claim.flight.claimed = answer if isinstance(answer, Granted) else None, ticket
            claim.mark = mark
            if isinstance(answer, Busy):
                engine.flights.end(claim.flight)
            elif isinstance(answer, Found):
                try:
                    outcome = accept(engine, claim.call, answer, ticket, mark, sent)
                except OtherRelease as other:
                    is_first = claim.call is claim.flight.slot
                    claim.call = beside(claim.call, other) if is_first else claim.call
                    (moved if is_first else unreadable).append(claim)
                except Unreadable:
                    unreadable.append(claim)
                else:
                    engine.flights.end(claim.flight, outcome)
                    self._take(claim.call, outcome)
            else:
                to_load.append(claim)
        for again, look in ((moved, True), (unreadable, False)):
            if again:
                to_load += await self._claim_some(again, look)
        return to_load


def _is_inside_a_load_of(source: Source) -> bool:
    load = current_load()
    while load and load.source is not source:
        load = load.parent
    return load is not None
