"""What each command does. A command is a function of an `Invocation`, and returns the exit code."""

from collections.abc import Callable

from cachelayer.admin.commands import inspection, invalidation, journal, serving, warming, worker
from cachelayer.admin.commands.invocation import Invocation

COMMANDS: dict[str, Callable[[Invocation], int]] = {
    "invalidate": invalidation.invalidate,
    "clear": invalidation.clear,
    "stats": inspection.stats,
    "inspect": inspection.inspect,
    "doctor": inspection.doctor,
    "warm": warming.warm,
    "backlog": journal.backlog,
    "dead-letters": journal.dead_letters,
    "worker": worker.worker,
    "admin": serving.admin,
    "demo": serving.demo,
}
