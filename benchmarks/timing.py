"""Times a pair of statements in alternating rounds, so that both meet the same noise."""

import asyncio
import gc
import time
from statistics import median

ROUNDS = 15
ROUND_SECONDS = 0.04

runner = asyncio.Runner()


def heading(title, *columns):
    columns = columns or ("Peer", "Ours, µs", "Peer, µs", "Ratio", "Target")
    print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")


def row(*cells):
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def compare(path, peer_name, ours, theirs, names, target=None, callers=1):
    """Each statement is a call written as a user would write it. It can use `caller`, a number."""
    timers = [_timer(statement, names, callers) for statement in (ours, theirs)]
    counts = [max(2, int(ROUND_SECONDS / callers / min(timer(3) for _ in range(4)))) for timer in timers]
    rounds = [[timer(count) for timer, count in zip(timers, counts, strict=True)] for _ in range(ROUNDS)]
    ratio = median(peer / own for own, peer in rounds)
    own, peer = (
        f"{1e6 * median(times):.3g}" if median(times) < 1e-3 else f"{1e6 * median(times):,.0f}"
        for times in zip(*rounds, strict=True)
    )
    verdict = "" if target is None else f"{target:g}x {'met' if ratio >= target else 'MISSED'}"
    row(path, peer_name, own, peer, f"{ratio:.2f}x", verdict)


def _timer(statement, names, callers):
    is_async, namespace = "await " in statement, dict(names)
    exec(f"{'async ' * is_async}def loop(count, caller):\n for _ in range(count): {statement}", namespace)
    loop = namespace["loop"]

    async def together(count):
        began = time.perf_counter()
        await asyncio.gather(*[loop(count, caller) for caller in range(callers)])
        return time.perf_counter() - began

    def seconds_per_call(count):
        gc.collect(1)
        if is_async:
            return runner.run(together(count)) / count / callers
        began = time.perf_counter()
        loop(count, 0)
        return (time.perf_counter() - began) / count

    return seconds_per_call


def seconds_per_call(statement, names, callers=1):
    timer = _timer(statement, names, callers)
    return min(timer(max(3, 300 // callers)) for _ in range(5))
