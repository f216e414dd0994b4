"""The options of `cached_view`, checked as far as they can be without the view."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypedDict

from cachelayer.cache import Cache
from cachelayer.config import reject_unknown
from cachelayer.core.engine import Engine
from cachelayer.core.policy import Ttl
from cachelayer.errors import ConfigError
from cachelayer.shared.breaker import Catch, CircuitBreaker
from cachelayer.strategies.keying import Key
from cachelayer.strategies.options import DecoratorOptions, is_async, read_options
from cachelayer.strategies.tagging import Tags
from cachelayer.units import Duration, to_bytes
from cachelayer.web.http.clients import Proxies
from cachelayer.web.http.key_rules import KeyRules, read_names

_DEFAULTS: dict[str, Any] = {"query": None, "vary": (), "public": False, "max_body": "8MiB"}
_DEFAULTS |= {"unless": None, "canonical": True, "compress": None, "trusted_proxies": ()}


class ViewOptions(TypedDict, total=False):
    """The options of `cached_view`, whose docstring describes each of them."""

    query: Iterable[str] | None
    vary: Iterable[str]
    ignore: Iterable[str]
    public: bool
    max_body: int | str
    unless: Callable[[Any], object] | None
    canonical: Iterable[str] | bool
    compress: bool | None
    trusted_proxies: Iterable[str]
    tags: Tags
    key: Key
    name: str | None
    version: int | str | None
    when: Callable[[Any], object] | None
    copy: bool
    load_timeout: Duration
    shards: int
    refresh_ahead: float | str | None
    stale_while_revalidate: Duration | None
    stale_if_error: Duration | None
    soft_timeout: Duration | None
    fallback: Callable[..., Any] | None
    catch: Catch
    breaker: CircuitBreaker | None
    max_concurrent: int | None
    max_queued: int | None


@dataclass(frozen=True)
class ViewConfig:
    engine: Engine
    options: DecoratorOptions
    rules: KeyRules
    max_body: int
    unless: Callable[[Any], object] | None
    canonical: tuple[str, ...] | bool
    """The parameters that stay in the canonical link. True is for the default link, and False for none."""
    compress: bool | None
    proxies: Proxies


def read_config(
    cache: Cache, ttl: Ttl, given: Mapping[str, Any], kind: type[KeyRules] = KeyRules
) -> ViewConfig:
    cache = getattr(cache, "cache", cache)  # A `DjangoCache` has a `Cache` inside.
    if not isinstance(cache, Cache):
        raise ConfigError("give a cachelayer Cache first, as in @cached_view(cache, ttl='10m')")
    reject_unknown(given, ViewOptions.__annotations__, "option")
    all_of = {**(Cache.cached.__kwdefaults__ or {}), **_DEFAULTS, **given, "ttl": ttl, "unknown": {}}
    rules = kind(
        all_of["query"], all_of["vary"], all_of["ignore"], all_of["public"], all_of["key"] is not None
    )
    options = read_options(Cache.cached, all_of)
    unless, canonical, compress = all_of["unless"], all_of["canonical"], all_of["compress"]
    if unless is not None and (not callable(unless) or is_async(unless)):
        raise ConfigError("unless must be a plain function that takes the request")
    if not isinstance(compress, bool | None):
        raise ConfigError("compress must be True, False or None")
    return ViewConfig(
        cache._engine,
        options,
        rules,
        to_bytes(all_of["max_body"], "max_body"),
        unless,
        canonical if isinstance(canonical, bool) else tuple(read_names(canonical, "canonical")),
        compress,
        Proxies(all_of["trusted_proxies"]),
    )
