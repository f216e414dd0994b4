"""The arguments of a fragment's tag, checked and in the form that a key needs."""

import sys
from collections.abc import Hashable, Iterable
from importlib import import_module
from typing import Any

from cachelayer.cache import Cache
from cachelayer.errors import ConfigError, UncacheableArgument
from cachelayer.serialization.keys import PLAIN, UNKEYABLE, freeze
from cachelayer.serialization.names import check_entry_tags
from cachelayer.units import MAX_SECONDS, to_seconds
from cachelayer.web.fingerprints.objects import fingerprint_of


def read_seconds(ttl: Any) -> float:
    """As in Django's own tag, None is for ever and 0 is not at all."""
    if ttl is None:
        return MAX_SECONDS
    return 0 if ttl in (0, "0") else to_seconds(ttl, "a fragment's ttl")


def read_tags(tags: Any) -> tuple[str, ...]:
    checked = tuple(check_entry_tags([tags] if isinstance(tags, str) else tags))
    if "" in checked:
        raise ConfigError("a fragment's tag is empty: is its variable missing?")
    return checked


def vary_key(values: Iterable[object]) -> tuple[Hashable, ...]:
    try:
        return tuple([_frozen(value) for value in values])
    except RecursionError:
        raise UncacheableArgument("a fragment can't vary on a value that contains itself") from None


def _frozen(value: Any) -> Hashable:
    cls = type(value)
    if cls in PLAIN:
        return value  # type: ignore[no-any-return]
    if issubclass(cls, str):  # Safe text is rendered differently from the same text when it isn't safe.
        return ("safe", str.__str__(value)) if hasattr(cls, "__html__") else _whole(value)
    if cls is list or cls is tuple:
        return cls.__name__, *map(_frozen, value)
    if cls is dict:
        return "dict", *map(_frozen, value.items())
    if hasattr(cls, "_get_current_object"):  # One of Flask's proxies.
        return _frozen(value._get_current_object())
    if issubclass(cls, getattr(sys.modules.get("django.utils.functional"), "Promise", ())):
        return _frozen(str(value))
    return _whole(value)


def _whole(value: object) -> Hashable:
    try:
        return freeze(value)
    except UNKEYABLE:
        if fingerprint := fingerprint_of(value):
            return "fingerprint", fingerprint
    raise UncacheableArgument(
        f"a fragment can't vary on this {type(value).__name__}: "
        "vary on one of its attributes, or give its class a __cache_key__"
    )


def django_backend(alias: object) -> Any:
    """One of Django's `CACHES`. With no alias, the one that Django's own tag would choose."""
    if not getattr(getattr(sys.modules.get("django.conf"), "settings", None), "configured", False):
        raise ConfigError(
            "outside Django, give the fragments a cache with cache_fragments(environment, cache)"
        )
    caches = import_module("django.core.cache").caches
    if alias is None:
        alias = "template_fragments" if "template_fragments" in caches.settings else "default"
    if not (isinstance(alias, str) and alias in caches.settings):
        raise ConfigError(f"using={alias!r} is not in CACHES, which has {', '.join(caches.settings)}")
    return caches[alias]


def cache_under(backend: object) -> Cache:
    if not isinstance(cache := getattr(backend, "cache", backend), Cache):
        raise ConfigError(
            "a fragment needs a cachelayer Cache, or a Django cache whose BACKEND is "
            f"'cachelayer.web.django.DjangoCache', not a {type(backend).__name__}"
        )
    return cache
