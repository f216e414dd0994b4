"""The tests that every backend must pass, for sync and async callers.

In a test module, `from cachelayer_conformance import *`, and define a fixture `url`. It needs pytest, and
pytest-asyncio with `asyncio_mode = "auto"`.
"""

from importlib import import_module

import pytest

_SUITES = (
    "one_load",
    "invalidation",
    "local_copies",
    "storage",
    "freshness",
    "batches",
    "writing",
    "scopes",
    "dependencies",
)
pytest.register_assert_rewrite(*(f"{__name__}.{suite}" for suite in (*_SUITES, "fixtures")))

from cachelayer_conformance.fixtures import *  # noqa: E402, F403
from cachelayer_conformance.fixtures import __all__ as _fixtures  # noqa: E402

_tests = {
    name: test
    for suite in _SUITES
    for name, test in vars(import_module(f"{__name__}.{suite}")).items()
    if name.startswith("test_")
}
globals().update(_tests)
__all__ = [*_fixtures, *_tests]
