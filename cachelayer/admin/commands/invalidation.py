"""The commands `invalidate` and `clear`."""

import getpass
from contextlib import suppress
from typing import Any

from cachelayer.admin.commands.invocation import Invocation
from cachelayer.admin.console import processes
from cachelayer.errors import ConfigError


def invalidate(invocation: Invocation) -> int:
    return _invalidate(
        invocation,
        tags=invocation.arguments.tag,
        keys=invocation.arguments.key,
        functions=invocation.arguments.function,
        pages=invocation.arguments.page,
    )


def clear(invocation: Invocation) -> int:
    if not invocation.arguments.yes:
        about = invocation.admin.about()
        raise ConfigError(f"this would clear all of {about['namespace']!r} on {about['server']}: add --yes")
    return _invalidate(invocation, everything=True)


def _invalidate(invocation: Invocation, **targets: Any) -> int:
    operator = "the command line"
    with suppress(OSError, KeyError):  # A container's user may have no name.
        operator = getpass.getuser()
    with invocation.console.progress("waiting for every process to confirm"):
        result = invocation.admin.invalidate(operator, **targets)
    invocation.console.show(
        result, [f"Invalidated in {result['namespace']!r}; {processes(result['confirmed'])} confirmed."]
    )
    return invocation.warn(result)
