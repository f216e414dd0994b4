"""What a view reads beyond its key.

While it runs, the request lists only what is in the key. Anything else that it asks for by name is handed
over, and noted as a *dependency*, such as "header:user-agent" or "g.user". The page is then served only to
requests with the same dependencies.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from cachelayer.web.http.key_rules import KEYED, KeyRules

ADDRESS, HEADERS, QUERY, SELF, SESSION = "address", "headers", "query", "self", "session"
ABSENT = ("absent",)


class Tracker:
    def __init__(self, rules: KeyRules, query: str, on_read: Callable[[str], object]) -> None:
        self.rules, self.query, self._on_read = rules, query, on_read
        self.read: set[str] = set()
        self.private_reason: str | None = None
        """Why the response can't be shared, if the response itself doesn't show the reason."""

    def note(self, dependency: str) -> bool:
        if dependency not in self.read and dependency not in self.rules.ignored:
            self.read.add(dependency)
            self._on_read(dependency)
        return True

    def shows_header(self, native: str | bytes) -> bool:
        return bool(self.rules.header_roles[native] & KEYED)

    def ask_for_header(self, name: str) -> bool:
        """Whether the view may read the header. If it isn't in the key, it becomes a dependency."""
        if self.shows_header(name.encode("latin-1", "replace")):
            return True
        return not self.rules.hides_header(name) and self.note(f"header:{name}")

    def cookies(self, whole: Any, kind: "type[TrackedDict] | None" = None) -> "TrackedDict":
        rules = self.rules

        def ask(name: str) -> bool:
            is_keyed = rules.cookie_roles[name] & KEYED
            return bool(is_keyed or (not rules.hides_cookie(name) and self.note(f"cookie:{name}")))

        shown = {name: value for name, value in dict.items(whole) if rules.cookie_roles[name] & KEYED}
        return (kind or TrackedDict)(whole, shown, ask)

    def state(self, whole: dict[str, Any], prefix: str, **shown: object) -> "TrackedDict":
        """Track what middleware has left for the view. Iterating over it counts as reading all of it."""
        return _State(whole, shown, lambda name: name.startswith("__") or self.note(prefix + name))


class TrackedDict(dict[Any, Any]):
    """A dict that shows a part of `whole`. Reading another key adds that key, if `ask` agrees."""

    def __init__(self, whole: dict[Any, Any], shown: Mapping[Any, Any], ask: Callable[[Any], bool]) -> None:
        dict.__init__(self, shown)
        self._whole, self._given, self._ask = whole, dict(shown), ask
        self.instead: dict[Any, Any] = {}
        """Values to show in place of those in `whole`."""

    def _admit(self, key: Any) -> None:
        if key in self._given or dict.__contains__(self, key) or not isinstance(key, str):
            return
        if self._ask(key) and dict.__contains__(self._whole, key):
            self._given[key] = value = self.instead.get(key, dict.__getitem__(self._whole, key))
            dict.__setitem__(self, key, value)

    def __getitem__(self, key: Any) -> Any:
        self._admit(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self._admit(key)
        return super().__contains__(key)

    def __delitem__(self, key: Any) -> None:
        self._admit(key)
        super().__delitem__(key)

    def get(self, key: Any, *default: Any, **options: Any) -> Any:
        self._admit(key)
        return super().get(key, *default, **options)

    def pop(self, key: Any, *default: Any) -> Any:
        self._admit(key)
        return super().pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        self._admit(key)
        return super().setdefault(key, default)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(dict.items(self)),)

    def write_back(self, is_derived: Callable[[Any], object] = lambda key: False) -> None:
        """Let the rest of the request see what the view has changed."""
        for key in self._given.keys() - dict.keys(self):
            self._whole.pop(key, None)
        for key, value in dict.items(self):
            if self._given.get(key, ABSENT) is not value and not is_derived(key):
                self._whole[key] = value


class _State(TrackedDict):
    def __iter__(self) -> Iterator[Any]:
        for key in self._whole:
            self._admit(key)
        return super().__iter__()


@contextmanager
def tracking_attributes(
    request: object,
    shown: Mapping[str, Any],
    plain: Collection[str],
    is_derived: Callable[[str], object],
    ask: Callable[[str], bool],
) -> Iterator[None]:
    """Track a request's attributes in place, since the view may reach it in many ways.

    `shown` replaces some, and the `plain` ones stay. Those that it derives from others, it will derive anew.
    """
    cls: type = type(request)
    whole = vars(request)

    def may_have(name: str) -> bool:
        is_probe = name.startswith("_") and name not in whole
        return not (is_probe or name in plain or is_derived(name)) and ask(name)

    # `__getattr__` isn't called for a name that the class has a default for.
    kept = {
        n: v for n, v in whole.items() if n in plain or (n not in shown and hasattr(cls, n) and may_have(n))
    }
    attributes = TrackedDict(whole, kept | dict(shown), may_have)
    request.__dict__, request.__class__ = attributes, _tracking_subclass(cls)
    try:
        yield
    finally:
        request.__class__, request.__dict__ = cls, whole
        attributes.write_back(is_derived)


@cache
def _tracking_subclass(cls: type) -> type:
    def __getattr__(self: object, name: str) -> Any:
        try:
            return self.__dict__[name]
        except KeyError:
            if inherited := getattr(cls, "__getattr__", None):
                return inherited(self, name)
            raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}") from None

    return type(cls)(cls.__name__, (cls,), {"__getattr__": __getattr__, "__module__": cls.__module__})
