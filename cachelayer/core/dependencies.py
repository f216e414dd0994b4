"""The names that a result takes on from what its loader read, and how late its fill may be judged."""

from collections import Counter
from collections.abc import Collection, Sequence

from cachelayer.backend import ANY_KEY, Store, any_call_name, reaches
from cachelayer.core.engine import Engine
from cachelayer.local.entries import Call
from cachelayer.local.tier import LOCAL_ONLY
from cachelayer.runtime.load_context import Load, current_load
from cachelayer.serialization.names import MAX_TAGS, tag_names
from cachelayer.serialization.table_names import table_of

MAX_DEPENDENCIES = 50_000
MAX_KEYS = 40_000
MAX_CALLS_OF_A_FUNCTION = 10_000
MAX_RECURSIVE_CALLS = 100
MAX_ROWS_OF_A_TABLE = 2000
_FEW_CALLS = 10


def add_tags(*tags: str) -> None:
    """Add tags to the result that is being loaded. Outside a cached function or loader it does nothing.

    Use it for tags that only the data can tell, such as the author of a book.

    Args:
        *tags: Any text. `Cache.invalidate_tags` with one of them invalidates the result.

    Raises:
        ConfigError: A tag is not a string.
    """
    names = tag_names(tags)
    if load := current_load():
        load.inherited.update(names)


def dependencies(load: Load, calls: Sequence[Call]) -> set[bytes]:
    """Many calls of one function become "any call of it", many plain keys "any key", and many rows "any row".

    Otherwise the names would grow with the square of a recursion's depth, or of a batch's size.
    """
    names = (load.inherited | load.missed) - {LOCAL_ONLY}
    if len(names) <= _FEW_CALLS:
        return names
    groups = {name: group for name in names if (group := any_call_name(name) or table_of(name))}
    for group, count in Counter(groups.values()).items():
        if count > _most_of(group, calls):
            names.add(group)
    return {name for name in names if groups.get(name) not in names}


def _most_of(group: bytes, calls: Sequence[Call]) -> int:
    if group.startswith(b"d"):
        return max(MAX_ROWS_OF_A_TABLE // len(calls), _FEW_CALLS)
    most = max((MAX_KEYS if group == ANY_KEY else MAX_CALLS_OF_A_FUNCTION) // len(calls), _FEW_CALLS)
    is_recursion = group != ANY_KEY and group == any_call_name(calls[0].key)
    return min(most, MAX_RECURSIVE_CALLS) if is_recursion else most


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
    if changes.invalidated is None:
        return since
    logged = changes.invalidated.keys() & names
    is_sound = all(reaches(own_writes.get(name, since), changes.invalidated[name]) for name in logged)
    return changes.position if is_sound else since
