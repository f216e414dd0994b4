"""A two-tier cache: one load per key across all processes, and invalidation that wins every race."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cachelayer._public import *  # noqa: F403
else:
    # They are loaded at first use, so that the command line starts quickly.
    def __getattr__(name):
        if name == "__all__" or not name.startswith("_"):
            public = import_module("cachelayer._public")
            globals().update({each: getattr(public, each) for each in ("__all__", *public.__all__)})
        if name not in globals():
            raise AttributeError(f"module 'cachelayer' has no attribute {name!r}")
        return globals()[name]

    def __dir__():
        return __getattr__("__all__")
