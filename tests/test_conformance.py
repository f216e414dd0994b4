"""The shipped suite, on every backend."""

from cachelayer_conformance import *  # noqa: F403
