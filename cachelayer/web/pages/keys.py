"""What a page's key has before the view runs: all that is handed to the view and can't be tracked."""

from collections.abc import Hashable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

from cachelayer.serialization.scopes import frozen_scope
from cachelayer.web.http.adapter import ViewAdapter
from cachelayer.web.http.key_rules import HOLDERS, Pairs
from cachelayer.web.pages.apps import Apps
from cachelayer.web.pages.arguments import Arguments
from cachelayer.web.pages.context import ContextValue, ContextVariables
from cachelayer.web.pages.options import ViewConfig

_first = itemgetter(0)


class PageKey(NamedTuple):
    """Names the parts of a page's key. The key itself is a plain tuple, which is quicker to make."""

    base_key: Hashable
    query: str
    headers: Pairs
    arguments: Any
    context: tuple[tuple[str, Hashable], ...]
    """The fingerprints of the context variables and of the user, by origin."""
    app: bytes
    scope: Hashable


class PageKeys:
    def __init__(self, config: ViewConfig, arguments: Arguments, apps: Apps) -> None:
        self._rules, self._arguments, self._apps = config.rules, arguments, apps
        self._context, scopes = ContextVariables(config.rules), config.engine.settings.scope
        self._scopes = {False: frozen_scope(scopes.of_results), True: frozen_scope(scopes.of_values)}
        """The scope function, by whether the request's `base_key` has the language already."""

    async def make(
        self, adapter: ViewAdapter, query: str, headers: Pairs, given: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], list[ContextValue]]:
        """Return the fields of a `PageKey`, and the values behind its `context`."""
        values, context = self._context.current(adapter.keyed_context), ()
        if adapter.identity is not None and not self._rules.public:
            values.append(ContextValue("user", "user", adapter.identity))
        if values:
            values.sort(key=_first)
            fingerprints = await adapter.fingerprints([each.value for each in values])
            context = tuple(zip(map(_first, values), fingerprints, strict=True))  # type: ignore[assignment]
        arguments, scope = self._arguments.key(adapter, given), self._scopes[adapter.has_language]
        return (
            adapter.base_key,
            query,
            headers,
            arguments,
            context,
            self._apps.key(adapter),
            scope and scope(),
        ), values

    def by_name(
        self,
        adapter: ViewAdapter,
        key: PageKey,
        context: list[ContextValue],
        given: Mapping[str, Any],
        dependencies: tuple[str, ...],
    ) -> tuple[dict[str, Hashable], dict[str, object]]:
        """For advice: the fingerprints beyond the URL and the headers, and the values behind them."""
        fingerprints = {
            **self._apps.parts(adapter),
            **{dependency: adapter.dependency_fingerprint(dependency) for dependency in dependencies},
        }
        values = {
            **given,
            **{
                dependency: adapter.value_of(dependency)
                for dependency in dependencies
                if dependency.startswith(HOLDERS)
            },
        }
        if not self._rules.has_own_key:
            fingerprints |= key.arguments
        for each, (_, fingerprint) in zip(context, key.context, strict=True):
            fingerprints[each.name] = fingerprints.get(each.name), fingerprint
            values[each.name] = each.value
        return fingerprints, values


def incomparable(key: PageKey, context: list[ContextValue]) -> dict[str, object]:
    pairs = zip(context, key.context, strict=True)
    return {each.name: each.value for each, (_, fingerprint) in pairs if fingerprint is None}
