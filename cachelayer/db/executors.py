"""Lets a load follow the queries that it hands to a thread pool, which doesn't pass context variables on."""

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from cachelayer.runtime.load_context import Load, current, current_load, running


@functools.cache
def follow_thread_pools() -> None:
    """Outside a load, `submit` is as it was. Inside one, the job gets the load and no other variable."""
    submit: Any = ThreadPoolExecutor.submit

    @functools.wraps(submit)
    def submit_with_load(pool: Any, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if running and (load := current_load()):
            job = functools.partial(_run_for, load, job)
        return submit(pool, job, *args, **kwargs)

    ThreadPoolExecutor.submit = submit_with_load  # type: ignore[method-assign]


def _run_for(load: Load, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    token = current.set(load)
    try:
        return job(*args, **kwargs)
    finally:
        current.reset(token)
