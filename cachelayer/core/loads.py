"""The load that the running code belongs to, and the tags that it gathers."""

from contextvars import ContextVar
from dataclasses import dataclass
from math import inf

from cachelayer.core.names import tag_names


@dataclass(slots=True, eq=False)
class Load:
    tier: object
    """The local tier of the cache that is loading."""
    since: int | None
    """The log's position before the loader began. None if the server couldn't be asked."""
    inherited: set[bytes]
    parent: "Load | None"
    flight: object
    tainted: bool = False
    """It used a value that the server never vouched for."""
    stale_at: float = inf


current: ContextVar[Load | None] = ContextVar("cachelayer_load", default=None)
running: set[Load] = set()
"""While this is empty, a hit needn't look at `current`."""


def current_load() -> Load | None:
    load = current.get()
    return load if load in running else None  # A task that a loader started can outlive it.


def inherit(names: tuple[bytes, ...], vouched: bool = True) -> None:
    """Note that the running load, if any, used an entry. The first name is the key, which isn't inherited."""
    if running and (load := current_load()):
        load.inherited.update(names[1:])
        if not vouched:
            load.tainted = True


def add_tags(*tags: str) -> None:
    """Inside a loader, add tags that are known only from the data. Elsewhere it has no effect."""
    names = tag_names(tags)
    if load := current_load():
        load.inherited.update(names)
