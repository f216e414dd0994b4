"""Whose render it is, so that the queue of `max_concurrent` is fair."""

from contextlib import AbstractContextManager, nullcontext

from cachelayer.web.http.adapter import RequestAdapter
from cachelayer.web.http.clients import Proxies


def as_visitor(adapter: RequestAdapter, proxies: Proxies) -> AbstractContextManager[object]:
    return nullcontext()
