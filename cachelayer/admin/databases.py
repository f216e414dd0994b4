"""What the processes report of the databases that they track: its sum, and what `doctor` makes of it."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from cachelayer.backend import Finding

Json = dict[str, Any]

DATABASE = {
    "name": str,
    **dict.fromkeys(["has_outbox", "can_drain", "is_replica"], bool),
    "without_triggers": [str],
    "backlogs": [(int, int, bool)],
    "invalidations": {str: int},
}
_BUSIEST, _NAMED, _OVERDUE = 10, 20, 60


def busiest_tables(databases: list[Json]) -> list[Json]:
    counts = sum((Counter(database["invalidations"]) for database in databases), Counter[str]())
    return [{"name": name, "invalidations": count} for name, count in counts.most_common(_BUSIEST)]


def findings(databases: list[Json]) -> list[Finding]:
    found = (
        finding for database in databases if not database["is_replica"] for finding in _examine(database)
    )
    return list({finding.text: finding for finding in found}.values())


def _examine(database: Json) -> Iterator[Finding]:
    name, tables = database["name"], database["without_triggers"]
    if tables:
        listed = ", ".join(tables[:_NAMED]) + f" and {len(tables) - _NAMED} more" * (len(tables) > _NAMED)
        advice = "Only the app's own writes to them are followed, by table. See install_triggers()."
        yield Finding("database", "warning", f"tables of {name} without current triggers: {listed}", advice)
    else:
        yield Finding("database", "ok", f"every table of {name} has triggers")
    if database["has_outbox"] and not database["can_drain"]:
        advice = "Run install_triggers() again as the tables' owner, which grants the rights."
        yield Finding("database", "failure", f"a process may not drain the outbox of {name}", advice)
    for rows, seconds, is_ours in database["backlogs"]:
        if seconds > _OVERDUE and is_ours:
            advice = "Run a process that calls track and uses the cache, or else remove_triggers()."
            yield Finding(
                "database", "failure", f"nobody drains the outbox of {name}: {rows:,} rows wait", advice
            )
        elif seconds > _OVERDUE:
            text = f"another cache has left {rows:,} rows in the outbox of {name}"
            yield Finding("database", "warning", text, "They are removed once it has been away for an hour.")
