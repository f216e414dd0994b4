"""What a page's key has before the view runs: all that is handed to the view and can't be tracked."""

from collections.abc import Hashable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

from cachelayer.serialization.scopes import frozen_scope
from cachelayer.web.apps import Apps
from cachelayer.web.arguments import Arguments
from cachelayer.web.context import ContextValue, ContextVariables
from cachelayer.web.options import Setup
from cachelayer.web.rules import HOLDERS, Pairs
from cachelayer.web.visit import Visit

_first = itemgetter(0)


class PageKey(NamedTuple):
    """It goes into the cache as a plain tuple."""

    place: Hashable
    query: str
    headers: Pairs
    arguments: Any
    context: tuple[tuple[str, Hashable], ...]
    """The fingerprints of the context variables and of the user, by origin."""
    app: bytes
    scope: Hashable


class PageKeys:
    def __init__(self, setup: Setup, arguments: Arguments, apps: Apps) -> None:
        self._rules, self._arguments, self._apps = setup.rules, arguments, apps
        self._context, scopes = ContextVariables(setup.rules), setup.engine.settings.scope
        self._scopes = {False: frozen_scope(scopes.of_results), True: frozen_scope(scopes.of_values)}
        """By whether the request's `place` has the language already."""

    async def make(
        self, visit: Visit, query: str, headers: Pairs, given: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], list[ContextValue]]:
        """Return the fields of a `PageKey`, and the values behind its `context`."""
        values, context = self._context.current(visit.settled_context), ()
        if visit.identity is not None and not self._rules.public:
            values.append(ContextValue("user", "user", visit.identity))
        if values:
            values.sort(key=_first)
            fingerprints = await visit.fingerprints([each.value for each in values])
            context = tuple(zip(map(_first, values), fingerprints, strict=True))  # type: ignore[assignment]
        arguments, scope = self._arguments.key(visit, given), self._scopes[visit.has_language]
        return (
            visit.place,
            query,
            headers,
            arguments,
            context,
            self._apps.key(visit),
            scope and scope(),
        ), values

    def by_name(
        self,
        visit: Visit,
        key: PageKey,
        context: list[ContextValue],
        given: Mapping[str, Any],
        facts: tuple[str, ...],
    ) -> tuple[dict[str, Hashable], dict[str, object]]:
        """For advice: the fingerprints beyond the URL and the headers, and the values behind them."""
        fingerprints = {**self._apps.parts(visit), **{fact: visit.portrait_of(fact) for fact in facts}}
        values = {**given, **{fact: visit.value_of(fact) for fact in facts if fact.startswith(HOLDERS)}}
        if not self._rules.has_own_key:
            fingerprints |= key.arguments
        for each, (_, fingerprint) in zip(context, key.context, strict=True):
            fingerprints[each.name] = fingerprints.get(each.name), fingerprint
            values[each.name] = each.value
        return fingerprints, values


def incomparable(key: PageKey, context: list[ContextValue]) -> dict[str, object]:
    pairs = zip(context, key.context, strict=True)
    return {each.name: each.value for each, (_, fingerprint) in pairs if fingerprint is None}
