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
from cachelayer.traffic.names import FORMAT, is_readable, key_part, read_name
from cachelayer.traffic.rules import Rule, TokenBucket
from cachelayer.traffic.state import OnOutage, engine_and_state, read_on_outage

Rules = Mapping[str, Rule | str | Mapping[str, Rule | str | None]]
"""The rules of a `RateLimiter`, by name. Each is a `Rule`, a rate, or a mapping with one for each plan."""
Subjects = Mapping[str, object]
"""Who is charged under each rule, by the rule's name."""

MAX_RULES, MAX_REFUSED = 16, 10_000
_random = random.SystemRandom()
_new = tuple.__new__


class Decision(NamedTuple):
    """The answer to a hit. It is true if the hit is allowed.

    Its numbers describe one rule: the rule that refuses for longest, or else has the least left.
    """

    allowed: bool
    """Whether the request may go ahead. Always True in a dry run."""
    rule: str | None
    """The name of that rule. None if no rule applied."""
    limit: int
    """The most units that the rule allows at once."""
    remaining: int
    """The units that are left."""
    retry_after: float
    """Seconds until this hit would be allowed. In a dry run, above 0 means that it would be refused."""
    reset_after: float
    """Seconds until the whole limit is there again."""
    delay: float
    """Seconds for which a leaky bucket holds the hit."""

    def __bool__(self) -> bool:
        return self.allowed

    def headers(self) -> dict[str, str]:
        """Return the `X-RateLimit-*` headers for a response, and `Retry-After` if the hit was refused.

        `Retry-After` is never too early. It has jitter, so that refused clients don't all return together.
        """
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
    """Limits how often clients may do something, across all processes.

    Example:
        ```python
        limiter = RateLimiter(cache, "api", {"ip": "20/s", "user": SlidingLog("300/min")})
        if not limiter.hit({"ip": address, "user": user_id}):
            ...  # answer 429
        ```

    Args:
        cache: The cache whose server keeps the counts.
        name: Limiters with the same name share their counts.
        rules: Up to 16 rules, by name. A rate such as `"20/s"` stands for a `TokenBucket`. A mapping such as
            `{"free": "5/s", "staff": None}` gives a rule for each plan, where None is no limit.
        dry_run: Allow every hit at once, and only count those that would be refused.
        on_outage: What happens while the server is away. With `"local"`, each process keeps the limits
            alone. `"open"` allows every hit, and `"closed"` refuses every hit.

    Raises:
        ConfigError: An argument is wrong, or the cache's server can't keep these rules exactly.
    """

    def __init__(
        self, cache: Cache, name: str, rules: Rules, *, dry_run: bool = False, on_outage: OnOutage = "local"
    ) -> None:
        self._engine, self._state = engine_and_state(cache)
        self._prefix = f"q{FORMAT}:" + read_name(name, "a limiter's name")
        if not isinstance(dry_run, bool):
            raise ConfigError("dry_run must be True or False")
        self.name, self.dry_run, self._on_outage = name, dry_run, read_on_outage(on_outage)
        self._plans = _read_plans(self._prefix, rules)
        self.subjects, self.plans = tuple(rules), tuple(plan for plan in self._plans if plan is not None)
        self._check_backend()
        self._counts = self._state.counters(
            self._engine, "rate-limit", name, "allowed", "refused", "without_server"
        ).counts
        self.aio = AsyncRateLimiter(self)
        """The same method, for async code."""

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
        """Charge a request to all the rules, or to none if one of them refuses it.

        Args:
            subjects: Who is charged under each rule, by the rule's name: a string, an integer or a UUID.
                None exempts the hit from that rule.
            cost: The units to charge. A cost above the limit is always refused.
            plan: The client's plan. It is required if the rules have plans.
            wait: Whether to wait for a leaky bucket's delay before returning.

        Returns:
            The decision, which is true if the request may go ahead.

        Raises:
            ConfigError: The subjects don't match the rules, the plan is unknown, or the cost is wrong.
            UncacheableArgument: A subject has another type.
        """
        names, checks = self._checks(subjects, cost, plan)
        if self._state.refused and (decision := self._still_refused(names, checks, cost)) is not None:
            return decision  # It holds in a forked child too.
        runtime = self._engine.blocking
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
                    checks.append((quota, quota.key + (subject if is_plain else key_part(subject))))  # type: ignore[operator]
            if type(cost) is int and 0 < cost < 2**53 and len(subjects) == len(self.subjects):
                return names, checks
        except (KeyError, TypeError) as error:
            if isinstance(error, CacheError):
                raise
        raise self._argument_error(subjects, cost, plan)

    def _argument_error(self, subjects: Any, cost: object, plan: object) -> ConfigError:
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
        known = self._state.refused.get((cost, *checks))
        if known is None or (now := self._engine.clock()) >= known[0]:
            return None
        until, rule_index, left, back_at = known
        self._counts["refused"] += 1
        fields = (
            self.dry_run,
            names[rule_index],
            checks[rule_index][0].capacity,
            left,
            until - now,
            back_at - now,
            0,
        )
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
                sent, partition_key = engine.clock(), self._prefix if len(self.subjects) > 1 else checks[0][1]
                verdict = await limits.hit(partition_key, checks, cost)
            if verdict[1] and not engine.shared.listener.inline:
                self._remember((cost, *checks), verdict, sent)
        except BackendUnavailable:
            self._counts["without_server"] += 1
            if self._on_outage != "local":
                is_open = self._on_outage == "open"
                self._counts["allowed" if is_open else "refused"] += 1
                return _UNLIMITED if is_open else _UNLIMITED._replace(allowed=self.dry_run, retry_after=1.0)
            verdict = self._state.limits.decide(checks, cost)
        decision = self._decision(names, checks, verdict)
        return await self._delayed(runtime, decision) if decision.delay and wait else decision

    def _remember(self, hit: Hashable, verdict: Verdict, sent: float) -> None:
        refused = self._state.refused
        if len(refused) >= MAX_REFUSED:  # The server still knows those who are forgotten here.
            live = [pair for pair in refused.copy().items() if pair[1][0] > sent]
            self._state.refused = refused = dict(live[-MAX_REFUSED // 2 :])
        refused[hit] = sent + verdict[1] / SECOND, verdict[0], verdict[2], sent + verdict[3] / SECOND

    def _decision(self, names: list[str], checks: list[Check], verdict: Verdict) -> Decision:
        rule_index, wait, left, reset, delay = verdict
        self._counts["refused" if wait else "allowed"] += 1
        allowed, limit = self.dry_run or not wait, checks[rule_index][0].capacity
        return _new(
            Decision, (allowed, names[rule_index], limit, left, wait / SECOND, reset / SECOND, delay / SECOND)
        )

    async def _delayed(self, runtime: Runtime, decision: Decision) -> Decision:
        if not self.dry_run:
            await runtime.sleep(decision.delay)
        return decision

    async def _hit(
        self, runtime: Runtime, subjects: Subjects, cost: int, plan: str | None, wait: bool
    ) -> Decision:
        names, checks = self._checks(subjects, cost, plan)
        if self._state.refused and (decision := self._still_refused(names, checks, cost)) is not None:
            return decision
        return await self._ask(runtime, names, checks, cost, wait)


class AsyncRateLimiter:
    """A `RateLimiter` for async code. Get it from `limiter.aio`."""

    def __init__(self, limiter: RateLimiter) -> None:
        self._limiter = limiter

    async def hit(
        self, subjects: Subjects, cost: int = 1, *, plan: str | None = None, wait: bool = True
    ) -> Decision:
        """Charge a request to all the rules, or to none if one of them refuses it.

        Args:
            subjects: Who is charged under each rule, by the rule's name: a string, an integer or a UUID.
                None exempts the hit from that rule.
            cost: The units to charge. A cost above the limit is always refused.
            plan: The client's plan. It is required if the rules have plans.
            wait: Whether to wait for a leaky bucket's delay before returning.

        Returns:
            The decision, which is true if the request may go ahead.

        Raises:
            ConfigError: The subjects don't match the rules, the plan is unknown, or the cost is wrong.
            UncacheableArgument: A subject has another type.
        """
        return await self._limiter._hit(self._limiter._engine.asyncio, subjects, cost, plan, wait)


def _read_plans(prefix: str, rules: Any) -> dict[str | None, list[tuple[str, Quota | None]]]:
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
        return None if rule is None else rule.quota(f"{prefix}:" + read_name(name, "a rule's name"))

    return {
        plan: [(name, quota_of(name, plan)) for name in rules]
        for plan in (sorted(planned[0], key=str) if planned else [None])
    }
