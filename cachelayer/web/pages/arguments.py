"""A view's arguments, and the options that are functions of them: `key`, `tags` and `fallback`.

Those options may also name `request` and any parameter of the path, so they are checked at the first request.
"""

import inspect
from collections.abc import Callable, Hashable, Mapping
from inspect import Parameter
from keyword import iskeyword
from typing import Any

from cachelayer.errors import ConfigError, UncacheableArgument
from cachelayer.serialization.keys import PLAIN
from cachelayer.serialization.names import tag_name
from cachelayer.strategies.keying import Keying
from cachelayer.strategies.parameters import Parameters
from cachelayer.strategies.tagging import make_tagger
from cachelayer.web.fingerprints.connections import connection_parameters
from cachelayer.web.http.adapter import ViewAdapter
from cachelayer.web.pages.advice import advice_for, advice_for_connections
from cachelayer.web.pages.options import ViewConfig


class _Bound:
    """The options, fitted to one set of names."""

    def __init__(self, config: ViewConfig, names: tuple[str, ...], view_name: str) -> None:
        def placeholder() -> None: ...

        vars(placeholder)["__signature__"] = inspect.Signature(
            [Parameter(n, Parameter.POSITIONAL_OR_KEYWORD) for n in names]
        )
        options, parameters = config.options, Parameters(placeholder, view_name)
        keying = Keying(parameters, config.rules.ignored.intersection(names) - {"request"}, options.key)
        self.key = keying.local_key
        self.tags = make_tagger(keying, options.tags)
        self.fallback = options.fallback and parameters.adapt(options.fallback, "fallback")[0]


class Arguments:
    def __init__(self, config: ViewConfig, view: Callable[..., Any], name: str, is_bound: bool) -> None:
        parameters = Parameters(view, name)
        self._config, self._name, self._ignored = config, name, config.rules.ignored
        self._positional = [p.name for p in parameters.all if p.kind <= Parameter.POSITIONAL_OR_KEYWORD]
        is_method = self._positional[:1] in (["self"], ["cls"])
        self._positional, self._skipped = self._positional[is_method:], is_method and not is_bound
        self._bound: dict[tuple[str, ...], _Bound] = {}
        if not any(p.kind is Parameter.VAR_KEYWORD for p in parameters.all):
            try:
                parameters.check_known([n for n in self._ignored - {"request"} if "." not in n], "ignore")
            except ConfigError as error:
                raise ConfigError(
                    f"{error}. Other things need a prefix, as in 'header:name' or 'cookie:name'"
                ) from None
        connections = [each for each in connection_parameters(view) if each not in self._ignored]
        if connections and not config.options.key:
            names, hint = ", ".join(map(repr, connections)), advice_for_connections(connections)
            raise ConfigError(f"{name} is given {names}, and a connection can't be part of a key. {hint}")

    def named(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if len(args) <= self._skipped:
            return kwargs
        names = self._positional
        return {
            names[index] if index < len(names) else f"_{index}": value
            for index, value in enumerate(args[self._skipped :])
        } | kwargs

    def key(self, adapter: ViewAdapter, given: Mapping[str, Any]) -> Hashable:
        """The arguments' part of the key. Path parameters count too, since middleware may change them."""
        if self._config.options.key:
            bound, arguments = self._bind(adapter, given)
            return bound.key(arguments)
        keyed, incomparable = [], {}
        for name, value in given.items():
            if name in self._ignored:
                continue
            if type(value) in PLAIN:
                keyed.append((name, value))
            elif not (isinstance(value, adapter.framework_types) or value is adapter.instance):
                keyed.append((name, fingerprint := adapter.fingerprint(value, by_own_key=True)))
                if fingerprint is None:
                    incomparable[name] = value
        if incomparable:
            raise UncacheableArgument(
                f"{self._name} is given {', '.join(map(repr, incomparable))}, which can't be part of a key. "
                + advice_for(incomparable)
            )
        return tuple(keyed)

    def tags(self, adapter: ViewAdapter, given: Mapping[str, Any]) -> list[bytes]:
        bound, arguments = self._bind(adapter, given)
        return list(map(tag_name, bound.tags(arguments)))

    def fallback(self, adapter: ViewAdapter, given: Mapping[str, Any]) -> Any:
        bound, arguments = self._bind(adapter, given)
        assert bound.fallback
        return bound.fallback(arguments)

    def _bind(self, adapter: ViewAdapter, given: Mapping[str, Any]) -> tuple[_Bound, tuple[Any, ...]]:
        offered = {**given, **adapter.path_params, **given}
        offered.setdefault("request", adapter.request)
        names = tuple([name for name in offered if name.isidentifier() and not iskeyword(name)])
        if names not in self._bound:
            self._bound[names] = _Bound(self._config, names, self._name)
        return self._bound[names], tuple(map(offered.get, names))
