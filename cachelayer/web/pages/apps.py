"""Telling apart the apps that serve a view, such as two that one factory made."""

import inspect
import secrets
from collections.abc import Callable, Hashable, Mapping
from contextvars import Context
from dataclasses import dataclass, field
from operator import is_
from types import SimpleNamespace
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from cachelayer.logs import log
from cachelayer.release.fingerprint import fingerprint_of_templates
from cachelayer.serialization.keys import digest
from cachelayer.strategies.fingerprint import Walk
from cachelayer.strategies.object_parts import is_from_library
from cachelayer.web.fingerprints.configuration import Configuration, read_configuration
from cachelayer.web.fingerprints.objects import fingerprint_of
from cachelayer.web.http.adapter import ViewAdapter

_ON_THE_APP = "_cachelayer_app"


@dataclass
class _App:
    """What is known of one app. It is kept on the app, and so ends with it."""

    settings: dict[str, tuple[object, Configuration]] = field(default_factory=dict)
    views: dict["Apps", "_Use"] = field(default_factory=dict)

    def fingerprint_of(self, name: str, value: object, app: object) -> Configuration:
        """A setting is read once, for all views, and again only if it is replaced."""
        known = self.settings.get(name)
        if known is None or known[0] is not value:
            new = read_configuration(f"app.{name}", value, app)
            if known and new.libraries:  # Their digests leave out much, so they may equal the old ones.
                new = new._replace(digest=digest(fingerprint_of(value) or secrets.token_hex()))
            known = self.settings[name] = value, new
        return known[1]


class _Fixed(NamedTuple):
    """The part of an app's key that is read once, at the view's first request."""

    digest: bytes
    unknown: list[object]
    snapshots: object
    """Kept here because the fingerprint module holds snapshots only weakly."""


@dataclass
class _Use:
    """One view in one app, with the settings as they last were."""

    app: object
    fixed: _Fixed
    values: list[object]
    parts: dict[str, Hashable]
    unknown: list[object]
    """What could make it differ from an app with an equal key: connections, and data that can change."""
    key: bytes


_first_uses: WeakValueDictionary[Hashable, _Use] = WeakValueDictionary()


class Apps:
    """One view's part of the key in each app."""

    def __init__(self, view: Callable[..., Any], name: str, entries: Hashable, reads_templates: bool) -> None:
        """Views with equal `entries` read each other's pages, if their apps have equal keys."""
        self._view, self._name, self._entries = view, name, entries
        self._named = set(getattr(getattr(inspect.unwrap(view), "__code__", None), "co_names", ()))
        self._reads_templates = reads_templates
        self._without_app = _App()

    def key(self, adapter: ViewAdapter) -> bytes:
        use, settings = self._known(adapter).views.get(self), adapter.app_settings
        if use and len(settings) == len(use.values) and all(map(is_, settings.values(), use.values)):
            return use.key
        return self._renew(adapter, use).key

    def parts(self, adapter: ViewAdapter) -> Mapping[str, Hashable]:
        """The fingerprint of each setting, under the name that `ignore` takes."""
        return self._known(adapter).views[self].parts

    def _known(self, adapter: ViewAdapter) -> _App:
        if adapter.app is None:
            return self._without_app
        attributes = vars(adapter.app)
        return attributes.get(_ON_THE_APP) or attributes.setdefault(_ON_THE_APP, _App())  # type: ignore[no-any-return]

    def _renew(self, adapter: ViewAdapter, old: _Use | None) -> _Use:
        app, known, settings = adapter.app, self._known(adapter), dict(adapter.app_settings)
        fixed = old.fixed if old else self._fixed(adapter)
        parts, unknown = dict[str, Hashable](), list(fixed.unknown)
        for name, value in settings.items():
            if (part := f"app.{name}") in adapter.rules.ignored:
                continue
            if old and part in old.parts and adapter.may_be_counter(value) and name not in self._named:
                parts[part] = old.parts[part]
            else:
                found = known.fingerprint_of(name, value, app)
                parts[part] = found.digest, self._templates(found.engines)
                unknown += [*found.unknown, *filter(_is_a_store, [value])]
        key = digest((fixed.digest, *sorted(parts.items())))
        use = _Use(app, fixed, list(settings.values()), parts, unknown, key)
        if old and old.parts == parts:
            old.values = use.values
            return old
        if not old and (first := known.views.setdefault(self, use)) is not use:
            return first  # Another request came first, and its render may have changed the app.
        self._keep_apart(use)
        known.views[self] = use
        return use

    def _fixed(self, adapter: ViewAdapter) -> _Fixed:
        """Read again what the view has captured, since a factory may fill it in after decoration."""
        walk, own = Walk(), read_configuration(self._name, self._view, adapter.app, adapter.instance)
        app = read_configuration(f"the app of {self._name}", tuple(adapter.app_parts()), adapter.app)
        captured = Context().run(walk.fingerprint, self._view)  # So no proxy leads to this request.
        data = [value for _, snapshot in walk.mutable if _is_a_store(value := snapshot.get())]
        unknown = [*own.unknown, *app.unknown, *(each for each in data if each is not adapter.app)]
        templates = self._templates([adapter.app, *own.engines, *app.engines])
        return _Fixed(digest((captured, own.libraries, app.digest, templates)), unknown, walk.mutable)

    def _templates(self, engines: list[object]) -> str | None:
        """A factory may set template folders after the release's fingerprint was taken."""
        return fingerprint_of_templates(engines) if engines and self._reads_templates else None

    def _keep_apart(self, use: _Use) -> None:
        first = _first_uses.setdefault((self._entries, use.key), use)
        if first.app is not use.app and not all(map(is_, use.unknown, first.unknown)):
            first.key, use.key = secrets.token_hex().encode(), secrets.token_hex().encode()
            log.warning(
                "two apps serve %s, and their settings don't tell them apart, so each process keeps its own "
                "pages. Give each app a name in app.config or app.state, or a cache with its own namespace",
                self._name,
            )


def _is_a_store(value: object) -> bool:
    """Whether an app may keep changing data in it. Records, such as dataclasses, are taken for settings."""
    cls = type(value)
    is_record = hasattr(cls, "__dataclass_fields__") or hasattr(cls, "model_fields") or cls is SimpleNamespace
    return issubclass(cls, list | dict | set) or not (is_record or is_from_library(cls))
