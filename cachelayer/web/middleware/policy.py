"""What middleware does before a request reaches the app, whether by ASGI or by WSGI."""

from abc import ABC, abstractmethod
from collections.abc import Iterable

from cachelayer.errors import ConfigError
from cachelayer.runtime.runtimes import Runtime
from cachelayer.traffic import RateLimiter, WaitingRoom
from cachelayer.traffic.state import engine_and_state
from cachelayer.web.http.adapter import RequestAdapter, ResponseParts
from cachelayer.web.http.key_rules import read_names


class MiddlewarePolicy(ABC):
    counts_requests = False

    def __init__(self, where: object, exempt: Iterable[str]) -> None:
        self.engine = (
            where._engine if isinstance(where, RateLimiter | WaitingRoom) else engine_and_state(where)[0]
        )
        self._exempt = [path.rstrip("/") + "/" for path in read_names(exempt, "exempt")]
        if not all(path.startswith("/") for path in self._exempt):
            raise ConfigError("each path in exempt must start with /")

    def exempts(self, path: str) -> bool:
        return any(f"{path}/".startswith(each) for each in self._exempt) and "/../" not in f"{path}/"

    @abstractmethod
    async def admit(self, runtime: Runtime, adapter: RequestAdapter) -> ResponseParts | list[tuple[str, str]]:
        """Return the refusal, or else the headers to add to the app's response."""

    def leave(self) -> None:  # noqa: B027
        """The response to an admitted request has ended."""
