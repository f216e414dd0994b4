"""The `scope` option, as a part of keys."""

from collections.abc import Callable, Hashable

from cachelayer.serialization.keys import PLAIN, freeze_argument

Scope = Callable[[], Hashable]
"""Gives the caller's scope, frozen."""


def frozen_scope(function: Callable[[], object] | None) -> Scope | None:
    if function is None:
        return None

    def scope() -> Hashable:
        value = function()
        if type(value) in PLAIN:
            return value
        return freeze_argument(value, "what scope= gave", "Return an id, such as a string or a number.")

    return scope
