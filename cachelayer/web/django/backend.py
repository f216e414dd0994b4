"""`DjangoCache`: a backend for the `CACHES` setting."""

import os
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from hashlib import blake2b
from typing import Any, NamedTuple

from asgiref.sync import sync_to_async
from django.conf import settings
from django.core.cache.backends.base import DEFAULT_TIMEOUT, BaseCache, default_key_func
from django.core.cache.utils import TEMPLATE_FRAGMENT_KEY_TEMPLATE
from django.utils import timezone, translation

from cachelayer.backend import run
from cachelayer.cache import Cache
from cachelayer.config import Scopes, read_config, read_scope
from cachelayer.db.django.connections import follow_transactions
from cachelayer.errors import BackendUnavailable, ConfigError, UncacheableValue
from cachelayer.release.fingerprint import release_of
from cachelayer.runtime import transactions
from cachelayer.runtime.load_context import forget_plain_keys, private_check
from cachelayer.serialization.scopes import Scope, frozen_scope
from cachelayer.strategies.by_key import ScopedKey
from cachelayer.strategies.compare_and_swap import (
    DELETE,
    KEEP_LIFE,
    KEEP_VALUE,
    LEAVE,
    MISSING,
    compare_and_swap,
)
from cachelayer.units import MAX_SECONDS
from cachelayer.urls import parse_url

_FRAGMENT_PREFIX = TEMPLATE_FRAGMENT_KEY_TEMPLATE.partition("%")[0]


class _Shared(NamedTuple):
    """Django makes a backend for each thread and each async request. They all need the same tiers."""

    cache: Cache
    unscoped: Cache
    """For Django's keys, which KEY_FUNCTION has already told apart."""
    fragment_scope: Scope


_shared: dict[Hashable, _Shared] = {}


def _share(location: Any, options: dict[str, Any], backend: BaseCache) -> _Shared:
    prefix = str(backend.key_prefix)
    if not isinstance(location, str):
        raise ConfigError("LOCATION must be one URL. Several hosts go in it, as in 'memcached://a,b'")
    url = location or os.environ.get("CACHELAYER_URL") or None
    if not re.fullmatch(r"[\w.:/-]{0,24}", prefix, re.ASCII):
        prefix = blake2b(prefix.encode(), digest_size=8).hexdigest()
    defaults: dict[str, Any] = {
        "namespace": ":".join(filter(None, (os.environ.get("CACHELAYER_NAMESPACE") or "django", prefix))),
        "local_entries": 0,
        "jitter": 0,  # A session must last as long as it was told to.
        "pickle_secret": blake2b(os.fsencode(settings.SECRET_KEY), person=b"cachelayer").digest(),
    }
    own = {name: value for name, value in options.items() if name not in ("MAX_ENTRIES", "CULL_FREQUENCY")}
    in_url = parse_url(url).options if url else {}
    chosen = {name: value for name, value in defaults.items() if name not in in_url} | read_config(own)
    makes_keys = backend.key_func is not default_key_func
    key = repr((url, sorted(chosen.items()))), makes_keys and (backend.key_func, prefix, backend.version)
    if key not in _shared:
        tenants = (
            [partial(backend.key_func, "scope", backend.key_prefix, backend.version)] if makes_keys else []
        )
        if scope := chosen.get("scope"):
            tenants.append(read_scope(scope, "scope").of_values)  # type: ignore[arg-type]
        cache = Cache(**{"url": url, **chosen, "scope": _scopes(tenants)})
        made = _Shared(cache, cache._without_scope(), _fragment_scope(cache))
        if _shared.setdefault(key, made) is made:
            follow_transactions(cache._engine)
    return _shared[key]


def _fragment_scope(cache: Cache) -> Scope:
    options = cache._engine.settings
    release, scope = release_of(options), frozen_scope(options.scope.of_results)
    assert scope
    return lambda: (release, scope())


def _scopes(tenants: Sequence[Callable[[], object]]) -> Scopes:
    def of_values() -> tuple[object, ...]:
        return tuple([tenant() for tenant in tenants])

    def of_results() -> tuple[object, ...]:
        return translation.get_language(), timezone.get_current_timezone_name(), *of_values()

    return Scopes(of_values if tenants else None, of_results)


class DjangoCache(BaseCache):
    """A backend for Django's `CACHES` setting, with the methods of Django's cache API.

    `LOCATION` is a cachelayer URL, and `OPTIONS` takes the options of `Cache`.

    Attributes:
        cache: The `Cache` beneath, for decorators, tags and statistics. It keeps results apart by
            `KEY_FUNCTION`, language and time zone.
    """

    def __init__(self, location: str, params: dict[str, Any]) -> None:
        super().__init__(params)
        self.cache, self._unscoped, self._fragment_scope = _share(location, params.get("OPTIONS", {}), self)
        self._engine = self.cache._engine

    def _key(self, key: Any, version: int | None) -> Hashable:
        """A template's fragment is a result, like a view's: each release and language has its own."""
        made = self.make_key(key, version)
        if not (isinstance(key, str) and key.startswith(_FRAGMENT_PREFIX)):
            return made
        return ScopedKey(made, self._fragment_scope)

    def _life(self, timeout: Any) -> float:
        """0 if the value expires at once."""
        timeout = self.default_timeout if timeout is DEFAULT_TIMEOUT else timeout
        return MAX_SECONDS if timeout is None else max(0, min(float(timeout), MAX_SECONDS))

    def _change(self, key: Any, version: int | None, how: Any, life: float) -> tuple[Any, Any]:
        return run(compare_and_swap(self._engine, self._engine.blocking, self._key(key, version), how, life))

    def get(self, key: Any, default: Any = None, version: int | None = None) -> Any:
        return self._unscoped.get(self._key(key, version), default)

    async def aget(self, key: Any, default: Any = None, version: int | None = None) -> Any:
        return await self._unscoped.aio.get(self._key(key, version), default)

    def get_many(self, keys: Iterable[Any], version: int | None = None) -> dict[Any, Any]:
        asked = {self._key(key, version): key for key in keys}
        return {asked[key]: value for key, value in self._unscoped.get_many(asked).items()}

    def set(self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> None:
        self.set_many({key: value}, timeout, version)

    def set_many(
        self, data: dict[Any, Any], timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> list[Any]:
        life = self._life(timeout)
        if (is_private := private_check.get()) and any(
            isinstance(value, str) and is_private(value.encode(errors="replace")) for value in data.values()
        ):
            life = 0  # Such as a form in Django's own `{% cache %}`. Its token works for no other request.
        if life and not self._engine.backend.replaces_in_one_step:
            return [
                key for key, value in data.items() if not self._set_without_a_gap(key, value, life, version)
            ]
        made = {self._key(key, version): value for key, value in data.items()}
        return [] if (self._unscoped.set_many(made, life) if life else self._delete(made)) else list(data)

    def _delete(self, keys: Iterable[Hashable]) -> bool:
        """Django's keys hold state, such as locks, which a second delete after the commit could destroy."""
        with transactions.outside():
            return self._unscoped.delete_many(keys)

    def _set_without_a_gap(self, key: Any, value: Any, life: float, version: int | None) -> bool:
        """A session that is missing for a moment is a logout."""
        try:
            self._change(key, version, lambda old: value, life)
            return True
        except (BackendUnavailable, UncacheableValue):
            # This drops the old value, or raises the cause.
            self._unscoped.set(self._key(key, version), value, life)
            return False

    def get_or_set(
        self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> Any:
        def load() -> Any:
            return default() if callable(default) else default

        def load_as_state() -> Any:
            """In Django a key lasts until its timeout, whatever becomes of the keys that it was made from."""
            value = load()
            forget_plain_keys()
            return value

        if life := self._life(timeout):
            return self._unscoped.get_or_load(self._key(key, version), load_as_state, life)
        return load() if (value := self.get(key, MISSING, version)) is MISSING else value

    def add(self, key: Any, value: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        life = self._life(timeout)
        old, _ = self._change(key, version, lambda old: value if old is MISSING and life else LEAVE, life)
        return old is MISSING

    def incr(self, key: Any, delta: int = 1, version: int | None = None) -> int:
        old, new = self._change(key, version, lambda old: LEAVE if old is MISSING else old + delta, KEEP_LIFE)
        if old is MISSING:
            raise ValueError(f"Key {key!r} not found")
        return new  # type: ignore[no-any-return]

    def touch(self, key: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None) -> bool:
        if not (life := self._life(timeout)):
            return self.delete(key, version)
        try:
            old, _ = self._change(key, version, lambda old: LEAVE if old is MISSING else KEEP_VALUE, life)
        except BackendUnavailable:
            return False
        return old is not MISSING

    def delete(self, key: Any, version: int | None = None) -> bool:
        try:
            old, _ = self._change(key, version, lambda old: DELETE, KEEP_LIFE)
        except BackendUnavailable:
            self.delete_many([key], version)  # It is replayed when the server is back.
            return False
        if isinstance(self._key(key, version), ScopedKey):
            self.delete_many([key], version)  # In the other releases and languages too.
        return old is not MISSING

    def delete_many(self, keys: Iterable[Any], version: int | None = None) -> None:
        self._delete([self._key(key, version) for key in keys])

    def clear(self) -> None:
        with transactions.outside():
            self._unscoped.clear()

    # The base class builds these from `aget` and `aset`, which would be neither atomic nor one round trip.
    async def aincr(self, key: Any, delta: int = 1, version: int | None = None) -> int:
        return await sync_to_async(self.incr)(key, delta, version)

    async def aget_or_set(
        self, key: Any, default: Any, timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> Any:
        return await sync_to_async(self.get_or_set)(key, default, timeout, version)

    async def aget_many(self, keys: Iterable[Any], version: int | None = None) -> dict[Any, Any]:
        return await sync_to_async(self.get_many)(keys, version)

    async def aset_many(
        self, data: dict[Any, Any], timeout: Any = DEFAULT_TIMEOUT, version: int | None = None
    ) -> list[Any]:
        return await sync_to_async(self.set_many)(data, timeout, version)

    async def adelete_many(self, keys: Iterable[Any], version: int | None = None) -> None:
        await sync_to_async(self.delete_many)(keys, version)
