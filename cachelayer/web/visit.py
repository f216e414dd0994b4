"""What the policy needs of a framework: one request, and the way to answer it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple

from cachelayer.serialization.keys import digest
from cachelayer.web import lazy_loads
from cachelayer.web.portraits import portrait
from cachelayer.web.rules import Matcher, Rules, header_name
from cachelayer.web.watching import ABSENT, HEADERS, SELF, SESSION, Watch

HANDLERS = ("get", "head", "post", "put", "patch", "delete", "options")

Headers = Sequence[tuple[str, str]]


class Reply(NamedTuple):
    """A response, taken apart."""

    status: int
    headers: Headers
    body: bytes | None
    """None for a stream or a file."""
    extras: tuple[tuple[str, Any], ...] = ()
    """Whatever else the adapter needs to rebuild it."""
    is_final: bool = True
    """False if the body is the view's data, which something further out will serialize."""


class Visit(ABC):
    request: Any
    method: str
    path: str
    place: Hashable
    """The scheme, the path, and whatever else the framework has settled, such as the language."""
    query: str
    """As sent, in Latin-1."""
    headers: Iterable[tuple[Any, Any]]
    """ASGI's pairs, or the items of a WSGI environment."""
    path_params: Mapping[str, Any]
    plumbing: tuple[type, ...] = ()
    """Arguments of these types are no part of a key."""
    identity: object = None
    """The user, if one has been resolved."""
    app: Any = None
    """None where a process has only one."""
    app_settings: Mapping[str, object] = {}
    """The app's own, which it may replace while it runs."""
    settled_context: Collection[str] = ()
    """The modules whose context variables `place` accounts for."""
    has_language = False
    """Whether `place` has Django's language and time zone."""
    is_public = False
    rules: Rules
    """Set by the view that it has come to."""
    declared_query: Matcher | None = None
    other_requests: tuple[object, ...] = ()
    """What `request` wraps."""
    session: Any = None
    instance: Any = None
    """The view's object, if it was made for this request."""
    usual_attributes: Collection[str] = ()
    """Those of such an object that the framework sets."""
    lazy: lazy_loads.LazyLoads | None = None
    """None until a fingerprint meets a database row."""

    @abstractmethod
    def look_up(self, fact: str) -> object:
        """What this request has for a fact that `watching` notes. It may block if that `is_slow`."""

    @abstractmethod
    def watching(self, watch: Watch) -> AbstractContextManager[object]:
        """Make this a GET for the canonical query, and note what is read of it."""

    @abstractmethod
    async def call(self, view: Callable[[], Any]) -> Any:
        """Run a view as the framework would."""

    @abstractmethod
    async def render(self, view: Callable[[], Any]) -> Any:
        """`call`, and make a finished response of the result."""

    @abstractmethod
    def take_apart(self, response: Any) -> Reply: ...

    @abstractmethod
    def build(self, status: int, headers: Headers, body: bytes, extras: Any, own: Any) -> Any:
        """Make a response. It inherits the work left to do after `own`, if this request rendered one."""

    @abstractmethod
    def mark(self, result: Any, headers: Headers) -> Any:
        """Add headers to what a view returned, by `pages.add_headers`."""

    @abstractmethod
    def status_of(self, error: Exception) -> int | None:
        """For an exception that is the framework's way to answer."""

    @abstractmethod
    def header(self, name: str) -> str | None:
        """By its lower-case name."""

    @abstractmethod
    async def user_id(self) -> object:
        """Of the user that the framework has authenticated, or None."""

    @abstractmethod
    def route(self) -> str:
        """The same for all URLs of a route, and in every process."""

    @abstractmethod
    def app_parts(self) -> Iterable[object]:
        """What else, beyond its settings, makes the app differ from another of the same factory."""

    def may_be_counter(self, setting: object) -> bool:
        return False

    def can_track(self, value: object) -> bool:
        """Whether it is another object for this request, whose reads `watching` will note from now on."""
        return False

    def is_slow(self, fact: str) -> bool:
        """Whether working it out may take a query."""
        return fact.startswith(lazy_loads.PREFIX)

    async def querying(self, work: Callable[[], Any]) -> Any:
        """Do work that may take a query."""
        return work()

    async def loading(self, work: Callable[[], Any]) -> Any:
        """Do work that is likely to take a query."""
        return await self.querying(work)

    def load_early(self) -> None:
        """Load what can't be first read under `watching`."""
        self.portrait_of(SESSION)

    @property
    def _portraits(self) -> dict[str, Hashable]:
        return vars(self).setdefault("_known", {})  # type: ignore[no-any-return]

    def fingerprint(self, value: object, by_own_key: bool = False, source: str = lazy_loads.KEY) -> Hashable:
        """None if the value can't be compared."""
        watched = self.request, self.instance, self.app, *self.other_requests
        return portrait(value, watched, self.can_track, by_own_key, partial(self._note_row, source))

    def _note_row(self, source: str, row: object) -> None:
        self.lazy = self.lazy or lazy_loads.LazyLoads()
        self.lazy.add(source, row)

    async def fingerprints(self, values: Sequence[object]) -> list[Hashable]:
        found = list(map(self.fingerprint, values))
        if None in found:  # A lazy object may need a query.
            found = await self.querying(lambda: list(map(self.fingerprint, values)))
        return found

    def portrait_of(self, fact: str) -> Hashable:
        """As it was when first asked for, since the view may change it. None if it can't be compared."""
        if fact not in self._portraits:
            self._portraits[fact] = self.fingerprint(self.value_of(fact), source=fact)
        return self._portraits[fact]

    def value_of(self, fact: str) -> object:
        if fact == HEADERS:
            return sorted(filter(None, (header_name(name) for name, _ in self.headers)))
        if fact == SELF:
            return self.own_attributes()
        if fact.startswith(lazy_loads.PREFIX):
            if (source := lazy_loads.source_of(fact)) != lazy_loads.KEY:
                self.portrait_of(source)
            return self.lazy.load(fact) if self.lazy else ABSENT
        if fact.startswith("self."):
            return vars(self.instance).get(fact[5:], ABSENT) if self.instance is not None else ABSENT
        return self.header(fact[7:]) if fact.startswith("header:") else self.look_up(fact)

    def own_attributes(self) -> list[str]:
        """What a view class has put on `self` before its handler runs."""
        return sorted(
            name
            for name, value in (vars(self.instance) if self.instance is not None else {}).items()
            if not (name in self.usual_attributes or name in HANDLERS or value is self.request)
        )

    async def digest_of(self, facts: Sequence[str]) -> bytes:
        def work() -> bytes:
            return digest(tuple(map(self.portrait_of, facts)))

        is_slow = any(self.is_slow(fact) for fact in facts if fact not in self._portraits)
        return await self.loading(work) if is_slow else work()

    @contextmanager
    def watching_session(self, watch: Watch) -> Iterator[None]:
        """All three frameworks flag a session that is read or changed, and send its cookie after the view."""
        session = self.session
        before = {flag: getattr(session, flag) for flag in ("accessed", "modified") if hasattr(session, flag)}
        for flag in before:
            setattr(session, flag, False)
        try:
            yield
        finally:
            if getattr(session, "accessed", False):
                watch.note(SESSION)
            if getattr(session, "modified", False) or (
                SESSION in watch.read
                and portrait(self.look_up(SESSION)) not in (None, self.portrait_of(SESSION))
            ):
                watch.sign = "session-changed"
            for flag in filter(before.get, before):
                setattr(session, flag, True)

    async def prepare(self) -> None:
        was_accessed = getattr(self.session, "accessed", True)
        await self.querying(self.load_early)
        if not was_accessed:  # Or the response would say that it varies by cookie.
            self.session.accessed = False
