"""The names that a result takes on from what its loader read, and how late its fill may be judged."""

from collections import Counter
from collections.abc import Collection, Sequence

from cachelayer.backend import Store, any_call_name, reaches
from cachelayer.core.engine import Engine
from cachelayer.local.entries import Call
from cachelayer.local.tier import LOCAL_ONLY
from cachelayer.runtime.load_context import Load, current_load
from cachelayer.serialization.names import MAX_TAGS, tag_names

MAX_DEPENDENCIES = 50_000
MAX_CALLS_OF_A_FUNCTION = 10_000
MAX_RECURSIVE_CALLS = 100
_FEW_CALLS = 10


def add_tags(*tags: str) -> None:
    """Inside a loader, add tags that are known only from the data. Elsewhere it has no effect."""
    names = tag_names(tags)
    if load := current_load():
        load.inherited.update(names)


def dependencies(load: Load, calls: Sequence[Call]) -> set[bytes]:
    """Many calls of one function become "any call of it".

    Otherwise the names would grow with the square of a recursion's depth, or of a batch's size.
    """
    names = (load.inherited | load.missed) - {LOCAL_ONLY}
    if len(names) <= _FEW_CALLS:
        return names
    functions = {name: any_call for name in names if (any_call := any_call_name(name))}
    own, most = any_call_name(calls[0].key), max(MAX_CALLS_OF_A_FUNCTION // len(calls), _FEW_CALLS)
    for any_call, count in Counter(functions.values()).items():
        if count > (min(most, MAX_RECURSIVE_CALLS) if any_call == own else most):
            names.add(any_call)
    return {name for name in names if functions.get(name) not in names}


def most_dependencies(calls: Sequence[Call]) -> int:
    """For each entry of one load."""
    return max(MAX_DEPENDENCIES // len(calls), MAX_TAGS)


async def last_sound_position(
    engine: Engine,
    store: Store,
    load: Load,
    call: Call,
    names: Collection[bytes],
    since: int,
    mark: int,
) -> int:
    """How far past `since` the names are known to have stood, apart from the loader's own writes.

    The server's log is short, but this process has followed it. `mark` is from before `since` was asked for.
    """
    written = (load.own_writes.keys() & names).difference(call.names)
    own_writes = {name: load.own_writes[name] for name in written}
    applied = engine.local.position
    if (
        applied
        and reaches(applied, since)
        and not engine.local.invalidated_since(mark, names, since, own_writes)
    ):
        since = applied
    if all(reaches(since, position) for position in own_writes.values()):
        return since
    changes = await store.changes_since(since)
    if changes.positions is None:
        return since
    logged = changes.positions.keys() & names
    is_sound = all(reaches(own_writes.get(name, since), changes.positions[name]) for name in logged)
    return changes.position if is_sound else since
