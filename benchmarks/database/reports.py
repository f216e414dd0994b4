"""Asks the contenders' processes for their figures, and prints the tables."""

from statistics import median

from benchmarks.database.contenders import (
    BY_ROW,
    BY_TABLE,
    CACHALOT,
    CACHEOPS,
    SHARED_BY_ROW,
    SHARED_UNTRACKED,
    UNCACHED,
    UNTRACKED,
)
from benchmarks.timing import ROUNDS, heading, row

AUTOMATIC = CACHEOPS, CACHALOT, BY_TABLE, BY_ROW


def microseconds(seconds):
    return f"{1e6 * seconds:,.{2 if abs(seconds) < 1e-5 else 0}f}"


def verdict(target, is_met):
    return f"{target} {'met' if is_met else 'MISSED'}"


def freshness(processes):
    """The process without a cache does the same reads and writes, and so gives the right answers."""
    truth = processes[UNCACHED]("matrix:run")
    changes = {pair: after for pair, (before, _, after, _) in truth.items() if before != after}
    by_models = {pair for pair in changes if truth[pair][3]}
    heading(
        "Freshness",
        f"Kinds of read cached, of {len({read for read, _ in truth})}",
        f"Changes missed, of {len(changes)}",
        f"Of the {len(by_models)} that send a signal",
        "A write during a load",
        "Another program's write",
    )
    for contender in AUTOMATIC:
        process = processes[contender]
        outcomes = process("matrix:run")
        assert all(outcomes[pair][0] == truth[pair][0] for pair in truth), "wrong before the write"
        missed = {pair for pair, after in changes.items() if outcomes[pair][2] != after}
        uncached = {read for (read, _), (_, was_hit, _, _) in outcomes.items() if not was_hit}
        row(
            contender.name,
            len({read for read, _ in outcomes} - uncached),
            len(missed),
            len(missed & by_models),
            process("workloads:write_during_a_load"),
            process("workloads:write_by_another_program"),
        )

    truth = processes[UNCACHED]("workloads:run_mixes")
    heading("Hits, with one write in 20 operations", *(mix.capitalize() for mix in truth))
    for contender in AUTOMATIC:
        mixes = processes[contender]("workloads:run_mixes")
        row(contender.name, *(_hit_ratio(mixes[mix], truth[mix]) for mix in truth))


def _hit_ratio(outcomes, truth):
    wrong = sum(answer != right for (answer, _), (right, _) in zip(outcomes, truth, strict=True))
    ratio = sum(was_hit for _, was_hit in outcomes) / len(outcomes)
    return f"{ratio:.1%}" + (f", and {wrong} wrong answers" if wrong else "")


def _take_turns(processes, calls):
    """The seconds of each (contender, call), in rounds that meet the same noise."""
    for contender in {contender for contender, _ in calls}:
        processes[contender]("calls:reset")
    rounds = [[processes[who]("calls:one_round", call) for who, call in calls] for _ in range(ROUNDS)]
    return dict(zip(calls, zip(*rounds, strict=True), strict=True))


def _ratio(these, those):
    return median(this / that for this, that in zip(these, those, strict=True))


def hits(processes):
    calls = {
        (BY_ROW, "hit"): "local hit",
        (UNTRACKED, "hit"): "local hit",
        (SHARED_BY_ROW, "hit"): "Redis hit",
        (SHARED_UNTRACKED, "hit"): "Redis hit",
        (CACHEOPS, "hit"): "automatic",
        (CACHEOPS, "cached_as_hit"): "`cached_as`",
        (CACHEOPS, "prepared_cached_as_hit"): "`cached_as` made once for the argument",
        (CACHALOT, "hit"): "automatic",
        (UNCACHED, "no_hit"): "three queries",
    }
    times = _take_turns(processes, list(calls))
    heading("A hit on a function of three queries", "µs", "Times our local hit", "Times our Redis hit")
    for call, how in calls.items():
        ratios = (f"{_ratio(times[call], times[ours, 'hit']):,.2f}x" for ours in (BY_ROW, SHARED_BY_ROW))
        row(f"{call[0].name}, {how}", microseconds(median(times[call])), *ratios)


def queries(processes):
    targets = {"outside a loader": 0.05, "inside a loader": 0.15, "a whole miss of three queries": None}
    heading("A query by primary key", "Without `track`, µs", "With, µs", "Added", "Target")
    for orm in ("Django", "SQLAlchemy"):
        call = f"queries:with_{orm.lower()}"
        rounds = [(processes[UNTRACKED](call), processes[BY_ROW](call)) for _ in range(2 * ROUNDS)]
        for index, (place, target) in enumerate(targets.items()):
            untracked, tracked = zip(*((off[index], on[index]) for off, on in rounds), strict=True)
            added = _ratio(tracked, untracked) - 1
            row(
                f"{orm}, {place}",
                microseconds(median(untracked)),
                microseconds(median(tracked)),
                f"{added:+.1%}",
                verdict(f"{target:.0%}", added < target) if target else "",
            )


def writes(processes):
    kinds = {"save": "`save`", "create": "`create`", "update_by_another_program": "Another program's UPDATE"}
    times = _take_turns(processes, [(who, kind) for kind in kinds for who in (UNCACHED, *AUTOMATIC)])

    def added(contender, kind):
        pairs = zip(times[contender, kind], times[UNCACHED, kind], strict=True)
        return median(own - plain for own, plain in pairs)

    heading("A write of one row, µs", *kinds.values())
    row(UNCACHED.name, *(microseconds(median(times[UNCACHED, kind])) for kind in kinds))
    for contender in AUTOMATIC:
        row(f"added by {contender.name}", *(microseconds(added(contender, kind)) for kind in kinds))
    met = (added(BY_ROW, kind) <= added(CACHEOPS, kind) for kind in ("save", "create"))
    row("Target, with triggers", *(verdict("cacheops' figure", is_met) for is_met in met), "")
