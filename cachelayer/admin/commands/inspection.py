"""The commands that only look: `stats`, `inspect` and `doctor`."""

import sys
import time
from dataclasses import asdict

from cachelayer.admin.commands.invocation import Invocation
from cachelayer.admin.console import state_lines
from cachelayer.admin.doctor import examine
from cachelayer.errors import BackendUnavailable, CacheError
from cachelayer.units import to_seconds


def stats(invocation: Invocation) -> int:
    if invocation.arguments.watch is None:
        invocation.console.show(state := invocation.state(), state_lines(state))
        return invocation.warn(state)
    pause = to_seconds(invocation.arguments.watch, "--watch")
    _ = invocation.admin  # Wrong settings end the command here, before the loop.
    while True:
        try:
            state = invocation.state()
            if sys.stdout.isatty() and not invocation.console.as_json:
                print("\x1b[H\x1b[J", end="")
            invocation.console.show(state, state_lines(state))
            invocation.warn(state)
        except BackendUnavailable as error:
            invocation.console.fail(str(error))
        time.sleep(pause)


def inspect(invocation: Invocation) -> int:
    if not (entries := invocation.admin.inspect(invocation.arguments.key)):
        hints = invocation.admin.warnings([]) or [
            "a function's is found only while a process has that function"
        ]
        raise CacheError(f"there is no such entry: {hints[0]}")
    lines = []
    for entry in entries:
        ttl, age = entry["ttl_seconds"], entry["age_seconds"]
        lines += [
            entry["name"],
            "  age   " + ("unknown, as the entry is corrupt" if age is None else f"{age:,} s"),
            f"  ttl   {ttl:,.1f} s" + " (stale)" * (ttl < 0),
            f"  size  {entry['bytes']:,} bytes",
            f"  tags  {', '.join(entry['tags']) or '(none)'}",
            *(f"  reads {each}" for each in entry["depends_on"]),
        ]
    invocation.console.show({"entries": entries}, lines)
    return 0


def doctor(invocation: Invocation) -> int:
    with invocation.console.progress("checking"):
        findings = list(examine(invocation.admin))
    lines = []
    for finding in findings:
        lines += [
            f"{finding.level:8} {finding.check:13} {finding.text}",
            *[" " * 23 + finding.cure] * bool(finding.cure),
        ]
    invocation.console.show({"findings": list(map(asdict, findings))}, lines)
    return +any(finding.level == "failure" for finding in findings)
