"""When this process began, and those that it was forked from. It may run code that they had imported."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_FORKED_WITHOUT_EXEC = 0x40  # Linux's PF_FORKNOEXEC.
_BEFORE_ANY_IMPORT = 0.05  # Also covers the rounding of the kernel's start times.
_IMPORTED_AT = time.time()


class Start(NamedTuple):
    at: float
    process: str
    """Equal for all who ask about that process."""


def start_times() -> list[Start]:
    """The latest first. Without Linux's /proc, only the import of this module is known."""
    starts, pid, program = [], "self", None
    with suppress(OSError, AttributeError):
        booted = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)
        while True:
            head, _, tail = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")
            number, _, name = head.partition(b" (")
            # A daemon's parent is init. Servers add the process's role to the end of its name.
            if name[:5] != (program := program or name[:5]):
                break
            _, parent, _, _, _, _, flags, *more = tail.split()
            ticks = int(more[12])
            at = booted + ticks / os.sysconf("SC_CLK_TCK") + _BEFORE_ANY_IMPORT
            starts.append(Start(at, f"{int(number)} {ticks}"))
            if not int(flags) & _FORKED_WITHOUT_EXEC:
                break
            pid = parent.decode()
    return starts or [Start(_IMPORTED_AT, repr(_IMPORTED_AT))]
