"""Who a request comes from, as far as that can be trusted."""

import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any

from cachelayer.errors import ConfigError
from cachelayer.logs import log
from cachelayer.web.http.key_rules import read_names

_UNIX = "unix"
_WITH_PORT = re.compile(r"\[(.+)\](?::\d+)?|([\d.]+):\d+")
_MOST_HOPS = 20
_IDS = ("pk", "id", "user_id", "sub", "username", "identity")


@lru_cache(4096)
def _parse(text: str) -> tuple[IPv4Address | IPv6Address, str] | None:
    """The address, and the client that it counts as: anyone can have a whole /64."""
    try:
        address = ip_address(
            next(filter(None, match.groups())) if (match := _WITH_PORT.fullmatch(text)) else text
        )
    except ValueError:
        return None
    if isinstance(address, IPv6Address):
        if not address.ipv4_mapped:
            return address, f"{IPv6Address(int(address) >> 64 << 64)}/64"
        address = address.ipv4_mapped
    return address, str(address)


class Proxies:
    def __init__(self, trusted: Iterable[str]) -> None:
        names = [name.strip() for name in read_names(trusted, "trusted_proxies")]
        try:
            self._networks = [ip_network(name, strict=False) for name in names if name != _UNIX]
        except ValueError as error:
            raise ConfigError(
                f"trusted_proxies takes addresses, networks such as '10.0.0.0/8', or 'unix': {error}"
            ) from None
        self._trusts_unix, self._has_warned = _UNIX in names, bool(names)

    def client(self, peer: object, forwarded_for: str | None, shared: str = "its rate limit") -> str:
        """Each proxy appends its own peer, so the list is true from the right up to an untrusted address."""
        known = _parse(peer[:64]) if isinstance(peer, str) else None
        if forwarded_for:
            if (
                not self._has_warned
                and (known is None or known[0].is_private)
                and str(peer) not in forwarded_for
            ):
                self._has_warned = True
                log.warning(
                    "requests seem to come through a proxy, and share %s: see trusted_proxies", shared
                )
            for hop in reversed(forwarded_for.replace("\n", ",").rsplit(",", _MOST_HOPS)):
                is_trusted = (
                    any(known[0] in network for network in self._networks) if known else self._trusts_unix
                )
                if not (is_trusted and (further := _parse(hop.strip()[:64]))):
                    break
                known = further
        return known[1] if known else _UNIX


def id_of(user: Any) -> object:
    """The id of any framework's user. None for an anonymous user."""
    if user is None or isinstance(user, str | int):
        return user
    if not getattr(user, "is_authenticated", True):
        return None
    if hasattr(user, "get_id"):
        return user.get_id()
    for name in _IDS:
        if (found := user.get(name) if isinstance(user, Mapping) else getattr(user, name, None)) is not None:
            return str(found)
    raise ConfigError(f"the user has none of {', '.join(_IDS)}: say who it is with keys={{'user': ...}}")
