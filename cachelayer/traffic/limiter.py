"""`RateLimiter`: several rules, charged together or not at all."""

import random
from collections.abc import Hashable, Mapping
from math import ceil
from typing import Any, NamedTuple

from cachelayer.backend import run
from cachelayer.backend.local_limits import LocalLimits
from cachelayer.backend.traffic import SECOND, Check, Quota, Verdict
from cachelayer.cache import Cache
from cachelayer.errors import BackendUnavailable, CacheError, ConfigError
from cachelayer.runtime.runtimes import Runtime
from cachelayer.traffic.home import (
    FORMAT,
    OnOutage,
    home_of,
    is_readable,
    read_name,
    read_on_outage,
    spelled,
)
from cachelayer.traffic.rules import Rule, TokenBucket

Rules = Mapping[str, Rule | str | Mapping[str, Rule | str | None]]
Subjects = Mapping[str, object]

MAX_RULES, MAX_REFUSED = 16, 10_000
_random = random.SystemRandom()
_new = tuple.__new__


class Decision(NamedTuple):
    """The figures are of the rule that binds: the one that refuses for longest, or has the least left."""

    allowed: bool
    rule: str | None
    """None if no rule applied."""
    limit: int
    remaining: int
    retry_after: float
    """Seconds until this hit would be allowed. In a dry run it is above 0 for one that would be refused."""
    reset_after: float
    """Seconds until the whole limit is there again."""
    delay: float
    """For how long a leaky bucket holds the hit."""

    def __bool__(self) -> bool:
        return self.allowed

    def headers(self) -> dict[str, str]:
        headers = {}
        if self.rule is not None:
            headers["X-RateLimit-Limit"], headers["X-RateLimit-Remaining"] = (
                str(self.limit),
                str(self.remaining),
            )
            headers["X-RateLimit-Reset"] = str(ceil(self.reset_after))
        if not self.allowed:
            headers["Retry-After"] = str(retry_after_header(self.retry_after))
        return headers


_UNLIMITED = Decision(True, None, 0, 0, 0, 0, 0)


def retry_after_header(seconds: float) -> int:
    """Never too early, and later for some, so that clients who were refused together return apart."""
    soonest = max(1, ceil(seconds))
    return soonest + _random.randint(0, min(max(2, soonest // 10), 60))


class RateLimiter:
    """`rules` has a rule for each kind of subject, or a rule for each plan, where None is no limit.

    While the server is away, each process keeps the limits alone, unless `on_outage` is "open" or "closed".
    """

    def __init__(
        self, cache: Cache, name: str, rules: Rules, *, dry_run: bool = False, on_outage: OnOutage = "local"
    ) -> None:
        self._engine, self._home = home_of(cache)
        self._place = f"q{FORMAT}:" + read_name(name, "a limiter's name")
        if not isinstance(dry_run, bool):
            raise ConfigError("dry_run must be True or False")
        self.name, self.dry_run, self._on_outage = name, dry_run, read_on_outage(on_outage)
        self._plans = _read_plans(self._place, rules)
        self.subjects, self.plans = tuple(rules), tuple(plan for plan in self._plans if plan is not None)
        self._check_backend()
        self._counts = self._home.tally(
            self._engine, "rate-limit", name, "allowed", "refused", "without_server"
        ).counts
        self.aio = AsyncRateLimiter(self)

    def _check_backend(self) -> None:
        engine = self._engine
        limits, scheme = engine.shared.traffic(engine.blocking).limits, engine.settings.address.scheme
        quotas = {quota for plan in self._plans.values() for _, quota in plan if quota}
        if (
            not limits
            or not limits.algorithms.issuperset(quota.algorithm for quota in quotas)
            or (len(self.subjects) > 1 and not limits.stacks)
        ):
            able = "only a single FixedWindow" if limits else "no rate limit"
            raise ConfigError(
                f"{able} can be exact on {scheme}://: use Redis, which on Memcached may be the bus="
            )

    def hit(
        self, subjects: Subjects, cost: int = 1, *, plan: str | None = None, wait: bool = True
    ) -> Decision:
        """Charge each rule's subject, or none. A subject of None is exempt from its rule.

        It returns after a leaky bucket's delay, unless `wait` is False.
        """
        names, checks = self._checks(subjects, cost, plan)
        runtime = self._engine.blocking
        if self._home.refused and (decision := self._still_refused(names, checks, cost)) is not None:
            return decision
        if type(limits := self._engine.shared.traffic(runtime).limits) is LocalLimits and checks:
            decision = self._decision(names, checks, limits.decide(checks, cost))
            if not (decision.delay and wait):
                return decision
            return run(self._delayed(runtime, decision))
        return run(self._ask(runtime, names, checks, cost, wait))

    def _checks(self, subjects: Subjects, cost: int, plan: str | None) -> tuple[list[str], list[Check]]:
        names, checks = [], []
        try:
            for name, quota in self._plans[plan]:
                if (subject := subjects[name]) is not None and quota:
                    names.append(name)
                    is_plain = type(subject) is str and is_readable(subject)
                    checks.append((quota, quota.key + (subject if is_plain else spelled(subject))))  # type: ignore[operator]
            if type(cost) is int and 0 < cost < 2**53 and len(subjects) == len(self.subjects):
                return names, checks
        except (KeyError, TypeError) as error:
            if isinstance(error, CacheError):
                raise
        raise self._complaint(subjects, cost, plan)

    def _complaint(self, subjects: Any, cost: object, plan: object) -> ConfigError:
        if plan not in list(self._plans):
            plans = ", ".join(map(repr, self.plans)) or "none"
            return ConfigError(f"{self.name!r} has no plan {plan!r:.60}: its plans are {plans}")
        if not isinstance(subjects, Mapping) or set(subjects) != set(self.subjects):
            example = ", ".join(f"{name!r}: ..." for name in self.subjects)
            return ConfigError(
                f"{self.name!r} needs a subject, or None, for each of its rules: {{{example}}}"
            )
        return ConfigError(f"cost={cost!r:.60} must be a whole number above zero, and below 2**53")

    def _still_refused(self, names: list[str], checks: list[Check], cost: int) -> Decision | None:
        """Nothing gives units back early, so the same hit is refused until its time."""
        known = self._home.refused.get((cost, *checks))
        if known is None or (now := self._engine.clock()) >= known[0]:
            return None
        until, binds, left, back_at = known
        self._counts["refused"] += 1
        fields = self.dry_run, names[binds], checks[binds][0].capacity, left, until - now, back_at - now, 0
        return _new(Decision, fields)

    async def _ask(
        self, runtime: Runtime, names: list[str], checks: list[Check], cost: int, wait: bool
    ) -> Decision:
        engine, limits = self._engine, self._engine.shared.traffic(runtime).limits
        if not (checks and limits):
            self._counts["allowed"] += 1
            return _UNLIMITED
        try:
            async with engine.shared.session(runtime, replays=False):
                sent, home = engine.clock(), self._place if len(self.subjects) > 1 else checks[0][1]
                verdict = await limits.hit(home, checks, cost)
            if verdict[1] and not engine.shared.listener.inline:
                self._remember((cost, *checks), verdict, sent)
        except BackendUnavailable:
            self._counts["without_server"] += 1
            if self._on_outage != "local":
                is_open = self._on_outage == "open"
                self._counts["allowed" if is_open else "refused"] += 1
                return _UNLIMITED if is_open else _UNLIMITED._replace(allowed=self.dry_run, retry_after=1.0)
            verdict = self._home.limits.decide(checks, cost)
        decision = self._decision(names, checks, verdict)
        return await self._delayed(runtime, decision) if decision.delay and wait else decision

    def _remember(self, hit: Hashable, verdict: Verdict, sent: float) -> None:
        refused = self._home.refused
        if len(refused) >= MAX_REFUSED:  # The server still knows those who are forgotten here.
            live = [pair for pair in refused.copy().items() if pair[1][0] > sent]
            self._home.refused = refused = dict(live[-MAX_REFUSED // 2 :])
        refused[hit] = sent + verdict[1] / SECOND, verdict[0], verdict[2], sent + verdict[3] / SECOND

    def _decision(self, names: list[str], checks: list[Check], verdict: Verdict) -> Decision:
        binds, wait, left, reset, delay = verdict
        self._counts["refused" if wait else "allowed"] += 1
        allowed, limit = self.dry_run or not wait, checks[binds][0].capacity
        return _new(
            Decision, (allowed, names[binds], limit, left, wait / SECOND, reset / SECOND, delay / SECOND)
        )

    async def _delayed(self, runtime: Runtime, decision: Decision) -> Decision:
        if not self.dry_run:
            await runtime.sleep(decision.delay)
        return decision

    async def _hit(
        self, runtime: Runtime, subjects: Subjects, cost: int, plan: str | None, wait: bool
    ) -> Decision:
        names, checks = self._checks(subjects, cost, plan)
        if self._home.refused and (decision := self._still_refused(names, checks, cost)) is not None:
            return decision
        return await self._ask(runtime, names, checks, cost, wait)


class AsyncRateLimiter:
    """`RateLimiter`'s method, awaited."""

    def __init__(self, limiter: RateLimiter) -> None:
        self._limiter = limiter

    async def hit(
        self, subjects: Subjects, cost: int = 1, *, plan: str | None = None, wait: bool = True
    ) -> Decision:
        return await self._limiter._hit(self._limiter._engine.asyncio, subjects, cost, plan, wait)


def _read_plans(place: str, rules: Any) -> dict[str | None, list[tuple[str, Quota | None]]]:
    if not (isinstance(rules, Mapping) and 0 < len(rules) <= MAX_RULES):
        raise ConfigError(f"give 1 to {MAX_RULES} rules by name, such as {{'ip': TokenBucket('20/s')}}")
    planned = [set(each) for each in rules.values() if isinstance(each, Mapping)]
    if planned and (not planned[0] or any(plans != planned[0] for plans in planned)):
        raise ConfigError("every rule that has plans must name the same ones, with None for no limit")

    def quota_of(name: str, plan: str | None) -> Quota | None:
        has_plans = isinstance(rules[name], Mapping)
        rule = rules[name][plan] if has_plans else rules[name]
        rule = TokenBucket(rule) if isinstance(rule, str) else rule
        if not (isinstance(rule, Rule) or (has_plans and rule is None)):
            raise ConfigError(f"the rule {name!r} must be one such as TokenBucket('20/s'), not {rule!r:.60}")
        return None if rule is None else rule.quota(f"{place}:" + read_name(name, "a rule's name"))

    return {
        plan: [(name, quota_of(name, plan)) for name in rules]
        for plan in (sorted(planned[0], key=str) if planned else [None])
    }
