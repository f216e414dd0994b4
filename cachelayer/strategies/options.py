"""The decorators' options, checked as far as they can be without the function."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from cachelayer.config import reject_unknown, takes_arguments
from cachelayer.core.policy import Policy, Ttl, make_concurrency_limit, read_ttl
from cachelayer.errors import ConfigError
from cachelayer.serialization.names import check_tags
from cachelayer.shared.breaker import CircuitBreaker, to_catch
from cachelayer.strategies.keying import Key
from cachelayer.strategies.refresh import StalePolicy
from cachelayer.strategies.tagging import Tags
from cachelayer.units import to_fraction, to_seconds, to_shards

BARE_DECORATOR = "@cache.cached(ttl=...) needs its parentheses, and a function below it"


@dataclass(frozen=True)
class DecoratorOptions:
    policy: Policy
    stale: StalePolicy
    tags: Tags
    ignore: Iterable[str]
    key: Key
    name: str | None
    version: int | str | None
    copy: bool
    shards: int
    fallback: Callable[..., Any] | None

    def policy_for(self, function_name: str, borrows: bool) -> Policy:
        limit = self.policy.limit
        return replace(self.policy, borrows=borrows, limit=limit and limit._replace(owner=function_name))


def read_options(decorator: Callable[..., Any], given: Mapping[str, Any]) -> DecoratorOptions:
    """`given` has the decorator's arguments by name. It may lack those that the decorator doesn't offer."""
    reject_unknown(given["unknown"], ["ttl", *(decorator.__kwdefaults__ or ())], "option")
    tags, fallback, stale = given["tags"], given.get("fallback"), _read_stale_policy(given)
    if not isinstance(given["copy"], bool):
        raise ConfigError("copy must be True or False")
    if not isinstance(given["version"], int | str | None):
        raise ConfigError("version must be a whole number or a string")
    if not (fallback is None or callable(fallback)):
        raise ConfigError("fallback must be a function of the same arguments, such as lambda: []")
    return DecoratorOptions(
        _read_policy(given, max(stale.stale_while_revalidate, stale.stale_if_error)),
        stale,
        tags if callable(tags) else check_tags(tags),
        given["ignore"],
        given.get("key"),
        given["name"],
        given["version"],
        given["copy"],
        to_shards(given.get("shards", 1)),
        fallback,
    )


def _read_policy(given: Mapping[str, Any], grace: float) -> Policy:
    when, breaker, ahead = given["when"], given["breaker"], given.get("refresh_ahead")
    if when is not None:
        _check_takes_result(when, "when")
    if not isinstance(breaker, CircuitBreaker | None):
        raise ConfigError("breaker must be a CircuitBreaker, such as CircuitBreaker(failures=5)")
    if ahead is not None and not (ahead := to_fraction(ahead, "refresh_ahead")):
        raise ConfigError("refresh_ahead is the part of the TTL after which to reload, such as 0.8, not 0")
    return Policy(
        checked_ttl(given["ttl"]),
        when,
        to_seconds(given["load_timeout"], "load_timeout"),
        refresh_ahead=ahead,
        grace=grace,
        limit=make_concurrency_limit("", given["max_concurrent"], given["max_queued"]),
        breaker=breaker,
        catch=to_catch(given.get("catch", Exception)),
    )


def _read_stale_policy(given: Mapping[str, Any]) -> StalePolicy:
    revalidating, failing, soft_timeout = (
        0 if given.get(name) is None else to_seconds(given[name], name)
        for name in ("stale_while_revalidate", "stale_if_error", "soft_timeout")
    )
    if soft_timeout and not failing:
        raise ConfigError("soft_timeout serves a stale value: say with stale_if_error how old it may be")
    return StalePolicy(revalidating, failing, soft_timeout)


def checked_ttl(ttl: Ttl) -> float | Callable[[Any], Any]:
    if callable(ttl):
        _check_takes_result(ttl, "ttl")
    return read_ttl(ttl)


def is_async(function: object) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def _check_takes_result(function: object, option: str) -> None:
    if not takes_arguments(function, 1):
        hint = f": {BARE_DECORATOR}" if option == "ttl" else ""
        raise ConfigError(f"{option} must be a function of one argument, the result{hint}")
