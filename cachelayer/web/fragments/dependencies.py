"""What one run of a block reads of its request.

A part that can be compared, such as "request.path" or the user, is a *dependency*: the fragment is served
only to requests with an equal one. After a read of any other part, such as the session, nothing is stored.

A hit looks its dependencies up again. So the fragment or the cached view around it sees the same reads as on
a miss.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from inspect import isfunction, ismethod
from typing import Any

from cachelayer.runtime.load_context import note_input, untracked
from cachelayer.serialization.keys import digest
from cachelayer.web.fingerprints.objects import fingerprint_of
from cachelayer.web.fragments import request_parts as parts
from cachelayer.web.fragments.attribute_reads import reading_through, tracking, unreported
from cachelayer.web.http.tracking import ABSENT

_VARIABLE = "variable "

_rendering: ContextVar["Dependencies | None"] = ContextVar("cachelayer_fragment", default=None)


class Dependencies:
    def __init__(self, find_request: Callable[[], object], find_variable: Callable[[str], object]) -> None:
        """`find_variable` takes the key of a variable from outside the block."""
        self._find_request, self._find_variable = find_request, find_variable
        self._outer = _rendering.get()
        self._fingerprints: dict[str, Hashable] = {}
        self._used: dict[str, tuple[str, object]] = {}
        self._tracked: dict[int, str] = {}
        self.read: set[str] = set()
        self.private_read: str | None = None
        """What the block read that keeps it from being stored."""

    @cached_property
    def _holders(self) -> dict[str, Any]:
        own: dict[str, Any] = unreported(parts.holders_of, self._find_request())
        return own or (self._outer._holders if self._outer else {})

    def digest_of(self, dependencies: Sequence[str]) -> bytes:
        return digest(tuple(map(self._fingerprint, dependencies)))

    @contextmanager
    def tracking(self) -> Iterator[None]:
        with ExitStack() as self._stack:
            self._stack.callback(_rendering.reset, _rendering.set(self))
            for path, holder in self._holders.items():
                if holder is None:
                    self.refuse("a request that this version of Flask doesn't let the cache track")
                else:
                    self._track(path, holder)
            with reading_through(self._read_attribute):
                yield

    def note_variable(self, key: str, name: str, value: object) -> None:
        """Note that the block uses a variable from outside it."""
        if key in self._used or id(value) in self._tracked:
            return
        self._used[key] = name, value
        if parts.is_private(name, value) or parts.is_request(value):
            return self.refuse(name)
        if parts.is_user(name, value):
            self._note(_VARIABLE + key)
        unreported(note_input, value)

    def finish(self, text: str) -> None:
        """Note what shows only once the block has run."""
        for key, (name, value) in self._used.items():
            if parts.is_user(name, value):  # A lazy object is loaded by now.
                self._note(_VARIABLE + key)
        if (g := self._holders.get("g")) is not None:  # Flask-WTF fills in a form's token before the block.
            for name, value in dict.items(unreported(vars, g)):
                if "csrf" in name and isinstance(value, str) and value in text:
                    self.refuse(f"g.{name}")

    def refuse(self, what: str) -> None:
        self.private_read = self.private_read or what
        if self._outer:
            self._outer.refuse(what)

    def _track(self, path: str, holder: object) -> None:
        if id(holder) not in self._tracked:
            self._tracked[id(holder)] = path
            self._stack.enter_context(tracking(holder))

    def _read_attribute(self, holder: object, name: str) -> Any:
        owner = self._tracked.get(id(holder))
        path = f"{owner}.{name}"
        if owner is None:
            self.refuse("another request")
        elif name in parts.PRIVATE_ATTRIBUTES or "csrf" in name.lower():
            self.refuse(path.removeprefix("context."))
        elif owner == "context":
            if name == "url_adapter":  # Flask's `url_for` takes the host and the prefix from it.
                self._note("request.url_root")
        elif owner == "request" and name in parts.URL_METHODS:
            self._note(f"request.{parts.URL_METHODS[name]}")
            value = getattr(holder, name)
            return partial(unreported, value) if ismethod(value) else value
        elif path in parts.HOLDERS and hasattr(inner := getattr(holder, name, None), "__dict__"):
            self._track(path, inner)
        elif not isfunction(getattr(type(holder), name, None)):  # A method's own reads are reported.
            self._note(path)
            note_input(getattr(holder, name))
        return getattr(holder, name)

    def _note(self, dependency: str) -> None:
        self.read.add(dependency)
        if self._fingerprint(dependency) is None:
            self.refuse(dependency)

    def _fingerprint(self, dependency: str) -> Hashable:
        """Taken only once, since the block may change the value. None if the value can't be compared."""
        if dependency not in self._fingerprints:
            self._fingerprints[dependency] = self._take_fingerprint(dependency)
            if self._outer and not dependency.startswith(_VARIABLE):  # It sees variables being looked up.
                if self._outer._holders.get("request") is self._holders.get("request"):
                    self._outer._note(dependency)
                else:
                    self._outer.refuse("another request")
        return self._fingerprints[dependency]

    def _take_fingerprint(self, dependency: str) -> Hashable:
        holders = self._holders
        try:
            # Otherwise a shared entry would depend on the cached session of the visitor who loaded it.
            with reading_through(None), untracked():
                return fingerprint_of(parts.loaded(self._look_up(dependency)), list(holders.values()))
        except Exception:  # If the block reads it, the block gets the same error.
            return None

    def _look_up(self, dependency: str) -> object:
        if dependency.startswith(_VARIABLE):
            return self._find_variable(dependency.removeprefix(_VARIABLE))
        first, *names = dependency.split(".", 2 if dependency.startswith(tuple(parts.HOLDERS)) else 1)
        value = self._holders.get(first, ABSENT)
        for name in names:
            value = getattr(value, name, ABSENT)
        return value() if names[-1] in parts.URL_METHODS and ismethod(value) else value
