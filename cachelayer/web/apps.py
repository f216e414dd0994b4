"""Telling apart the apps that serve a view, such as two that one factory made."""

import inspect
import secrets
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field
from operator import is_
from typing import Any
from weakref import WeakValueDictionary

from cachelayer.core.keys import digest
from cachelayer.core.link import log
from cachelayer.web.app_fingerprint import Fingerprint, fingerprint
from cachelayer.web.visit import Visit

_ON_THE_APP = "_cachelayer_app"


@dataclass
class _App:
    """What is known of one app. It is kept on the app, and so ends with it."""

    settings: dict[str, tuple[object, Fingerprint]] = field(default_factory=dict)
    views: dict["Apps", "_Use"] = field(default_factory=dict)

    def fingerprint_of(self, name: str, value: object, app: object) -> Fingerprint:
        """A setting is read once, for all views, and again only if it is replaced."""
        known = self.settings.get(name)
        if known is None or known[0] is not value:
            new = fingerprint(value, app)
            if known and (new.unknown or known[1].unknown):  # Nothing shows that it is like the old one.
                new = new._replace(digest=secrets.token_hex().encode())
            known = self.settings[name] = value, new
        return known[1]


@dataclass
class _Use:
    """One view in one app, with the settings as they last were."""

    app: object
    view: Callable[..., Any]
    fixed: Fingerprint
    values: list[object]
    parts: dict[str, Hashable]
    unknown: list[object]
    key: bytes

    def differs_from(self, other: "_Use") -> bool:
        """In a way that their keys, which are equal, don't show."""
        mine, theirs = fingerprint(self.view, self.app), fingerprint(other.view, other.app)
        unknown = [*mine.unknown, *self.unknown], [*theirs.unknown, *other.unknown]
        return mine.digest != theirs.digest or not all(map(is_, *unknown))


_first_uses: WeakValueDictionary[Hashable, _Use] = WeakValueDictionary()


class Apps:
    """One view's part of the key in each app."""

    def __init__(self, view: Callable[..., Any], name: str, entries: Hashable) -> None:
        """Views with equal `entries` read each other's pages, if their apps have equal keys."""
        self._view, self._name, self._entries = view, name, entries
        self._named = set(getattr(getattr(inspect.unwrap(view), "__code__", None), "co_names", ()))
        self._without_app = _App()

    def key(self, visit: Visit) -> bytes:
        use, settings = self._known(visit).views.get(self), visit.app_settings
        if use and len(settings) == len(use.values) and all(map(is_, settings.values(), use.values)):
            return use.key
        return self._renew(visit, use).key

    def parts(self, visit: Visit) -> Mapping[str, Hashable]:
        """The fingerprint of each setting, under the name that `ignore` takes."""
        return self._known(visit).views[self].parts

    def _known(self, visit: Visit) -> _App:
        if visit.app is None:
            return self._without_app
        attributes = vars(visit.app)
        return attributes.get(_ON_THE_APP) or attributes.setdefault(_ON_THE_APP, _App())  # type: ignore[no-any-return]

    def _renew(self, visit: Visit, old: _Use | None) -> _Use:
        app, known, settings = visit.app, self._known(visit), dict(visit.app_settings)
        fixed = old.fixed if old else self._fixed(visit)
        parts, unknown = dict[str, Hashable](), list(fixed.unknown)
        for name, value in settings.items():
            if (part := f"app.{name}") in visit.rules.ignored:
                continue
            if old and part in old.parts and visit.may_be_counter(value) and name not in self._named:
                parts[part] = old.parts[part]
            else:
                found = known.fingerprint_of(name, value, app)
                parts[part] = found.digest
                unknown += found.unknown
        key = digest((fixed.digest, *sorted(parts.items())))
        use = _Use(app, self._view, fixed, list(settings.values()), parts, unknown, key)
        if old and old.parts == parts:
            old.values = use.values
            return old
        self._keep_apart(use)
        known.views[self] = use
        return use

    def _fixed(self, visit: Visit) -> Fingerprint:
        """The view's own variant has the rest of what it captured, as it was at decoration."""
        own = fingerprint(self._view, visit.app).libraries
        return fingerprint((*own, *visit.app_parts()), visit.app)

    def _keep_apart(self, use: _Use) -> None:
        first = _first_uses.setdefault((self._entries, use.key), use)
        if first.app is not use.app and use.differs_from(first):
            first.key, use.key = secrets.token_hex().encode(), secrets.token_hex().encode()
            log.warning(
                "two apps serve %s, and their settings don't tell them apart, so each process keeps its own "
                "pages. Give each app a name in app.config or app.state, or a cache with its own namespace",
                self._name,
            )
