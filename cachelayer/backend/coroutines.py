"""Running an operation without an event loop, so that sync and async callers share one implementation."""

from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


class Raised(BaseException):
    """Carries a loader's StopIteration out to `run`. A coroutine would make it a RuntimeError."""


def run(operation: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine that never suspends, such as an operation of a blocking store."""
    try:
        operation.send(None)
    except StopIteration as end:
        return end.value  # type: ignore[no-any-return]
    except Raised as box:
        error: BaseException = box.args[0]
    else:
        error = RuntimeError("a blocking store suspended")
    raise error
