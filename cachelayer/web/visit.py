"""What the policy needs of a framework: one request, and the way to answer it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from cachelayer.core.keys import digest
from cachelayer.web.portraits import portrait
from cachelayer.web.rules import Matcher, header_name
from cachelayer.web.watching import ADDRESS, Watch

Headers = Sequence[tuple[str, str]]


class Reply(NamedTuple):
    """A response, taken apart."""

    status: int
    headers: Headers
    body: bytes | None
    """None for a stream or a file."""
    extras: tuple[tuple[str, Any], ...] = ()
    """Whatever else the adapter needs to rebuild it."""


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
    identity: Hashable = None
    """The user, if one has been resolved."""
    declared_query: Matcher | None = None

    @abstractmethod
    def look_up(self, fact: str) -> object:
        """What this request has for a fact that `watching` notes. It must not block."""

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
        """Give what a view returned those of the headers that it lacks."""

    @abstractmethod
    def status_of(self, error: Exception) -> int | None:
        """For an exception that is the framework's way to answer."""

    async def prepare(self) -> None:  # noqa: B027
        """Load what mustn't be first read under `watching`."""

    async def digest_of(self, facts: Mapping[str, object]) -> bytes:
        return self.digest_now(facts)

    def digest_now(self, facts: Mapping[str, object]) -> bytes:
        """An object that can't be compared may have been made from anything in the request."""
        return digest(
            tuple([self.portray(fact, value) or self._everything() for fact, value in facts.items()])
        )

    def portray(self, fact: str, value: object) -> Hashable:
        return portrait(value)

    def _everything(self) -> Hashable:
        return portrait([self.look_up(ADDRESS), [pair for pair in self.headers if header_name(pair[0])]])

    def fact(self, name: str) -> object:
        return self.header(name[7:]) if name.startswith("header:") else self.look_up(name)

    @abstractmethod
    def header(self, name: str) -> str | None:
        """By its lower-case name."""
