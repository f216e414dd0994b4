"""The `cached_batch` decorator: each id is cached as a call of its own, with the id in place of the list.

An entry holds `[value]`, or `[]` for an id that the function left out.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from inspect import Parameter
from typing import Any

from cachelayer.backend import run
from cachelayer.core.batches import Batch
from cachelayer.core.engine import Engine
from cachelayer.errors import ConfigError, UncacheableArgument, UncacheableValue
from cachelayer.local.entries import Call
from cachelayer.runtime.runtimes import Runtime
from cachelayer.serialization.keys import PLAIN, freeze_argument
from cachelayer.strategies.cached import CachedFunction
from cachelayer.strategies.options import DecoratorOptions
from cachelayer.strategies.parameters import Arguments
from cachelayer.strategies.tagging import Tags
from cachelayer.units import Duration, to_seconds

_ABSENT_TTL_BESIDE_A_FUNCTION = 60.0


class BatchFunction(CachedFunction):
    _strategy = "batch"

    def __init__(
        self,
        engine: Engine,
        function: Callable[..., Any],
        options: DecoratorOptions,
        over: str | None,
        absent_ttl: Duration | None,
    ) -> None:
        self._over = over or ""
        super().__init__(engine, function, options)
        policy, when = self._policy, self._policy.when
        absent = _ABSENT_TTL_BESIDE_A_FUNCTION if callable(policy.ttl) else policy.ttl
        absent = absent if absent_ttl is None else to_seconds(absent_ttl, "absent_ttl")
        self._policy = replace(
            policy,
            ttl=lambda found: policy.seconds(found[0]) if found else absent,
            when=when and (lambda found: not found or when(found[0])),
            borrows=True,
        )

    def _tags(self, options: DecoratorOptions) -> Tags:
        """Find the parameter with the ids, which a template may call `id`."""
        keyed, name = self._keying.keyed, self._parameters.function_name
        plain = [p.name for p in keyed if p.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
        candidates = [p for p in plain if not (self._parameters.owner and p == self._parameters.names[0])]
        if not self._over and len(candidates) > 1:
            candidates = [p for p in candidates if re.search("(^|_)(ids|keys)$", p)]
        if not self._over and len(candidates) == 1:
            (self._over,) = candidates
        if self._over not in plain:
            raise ConfigError(f"name the parameter of {name} that has the ids, as in over='user_ids'")
        self._index = self._parameters.names.index(self._over)
        if callable(options.tags) or "id" in self._parameters.names:
            return options.tags
        return [re.sub(r"(\{\{)|\{id\b", lambda m: m[1] or f"{{{self._over}", tag) for tag in options.tags]

    def decorate(self) -> Any:
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return run(self._read_all(self._engine.blocking, args, kwargs))

        async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
            return await self._read_all(self._engine.asyncio, args, kwargs)

        return self._add_attributes(async_wrapper if self._is_async else wrapper)

    def _extras(self, *instance: object) -> dict[str, Callable[..., Any]]:
        extras = super()._extras(*instance)
        return {name: extras[name] for name in extras.keys() - {"refresh", "keep_warm", "explain"}}

    def _keys(self, arguments: Arguments) -> list[Hashable]:
        """`invalidate` takes one id, or several. A tuple could be either."""
        given = arguments[self._index]
        is_one = isinstance(given, str | bytes) or not isinstance(given, Iterable)
        ids = [given] if is_one else [*given, given] if isinstance(given, tuple) else given
        rest = self._keying.local_key(self._with(arguments, None))
        return [(rest, self._frozen(one)) for one in ids]

    async def _read_all(self, runtime: Runtime, args: Arguments, kwargs: dict[str, Any]) -> dict[Any, Any]:
        engine, source, over = self._engine, self._source, self._over
        is_positional = (
            self._index < len(args)
            and self._parameters.all[self._index].kind <= Parameter.POSITIONAL_OR_KEYWORD
        )

        def with_ids(ids: object) -> tuple[Arguments, dict[str, Any]]:
            """The caller's arguments as they were given, which a decorator below may mind."""
            return (self._with(args, ids), kwargs) if is_positional else (args, kwargs | {over: ids})

        given = args[self._index] if is_positional else kwargs.get(over)
        if isinstance(given, str | bytes) or not isinstance(given, Iterable):
            raise UncacheableArgument(
                f"{source.name} takes a list of ids as {over!r}, not one {type(given).__name__}"
            )
        looked_up: Any = self._look_up(*with_ids(None))
        (rest, facet), arguments = looked_up if self._has_facet else ((looked_up[0], None), looked_up[1])
        ids: dict[Hashable, Any] = {}
        found: dict[Hashable, Any] = {}
        missing = []
        for one in given:
            key: Hashable = rest, one if type(one) in PLAIN else self._frozen(one)
            if self._has_facet:
                key = key, facet
            if key not in ids:
                ids[key] = one
                if engine.local.enabled and (entry := engine.local.hit(source, key)):
                    found[key] = entry.take()
                else:
                    missing.append(self._call(key, self._with(arguments, one) if self._tagger else ()))
        if len(set(ids.values())) < len(ids):
            raise UncacheableArgument(
                f"the ids for {source.name} must be fit for one dict: not both 1 and True"
            )

        def load(calls: Sequence[Call]) -> Any:
            wanted = [ids[call.local_key] for call in calls]
            return self._following(partial(load_ids, wanted), self._with(arguments, wanted))()

        def load_ids(wanted: list[Any]) -> Any:
            positional, keywords = with_ids(list(wanted))
            result = self._function(*positional, **keywords)
            return self._split_later(wanted, result) if self._is_async else self._split(wanted, result)

        if missing:
            found |= await Batch(engine, runtime, self._policy, load).read(missing)
        return {one: found[key][0] for key, one in ids.items() if found[key]}

    def _with(self, arguments: Arguments, ids: object) -> Arguments:
        return (*arguments[: self._index], ids, *arguments[self._index + 1 :])

    def _frozen(self, one: object) -> Hashable:
        name = self._source.name
        try:
            hash(one)
        except TypeError as error:
            raise UncacheableArgument(f"an id for {name} must be fit for a dict's key: {error}") from None
        return freeze_argument(one, f"an id for {name}", "Use a string, a number or a tuple.")

    async def _split_later(self, ids: list[Any], result: Any) -> list[list[Any]]:
        return self._split(ids, await result)

    def _split(self, ids: list[Any], result: Any) -> list[list[Any]]:
        name = self._source.name
        if not isinstance(result, Mapping):
            raise UncacheableValue(f"{name} must return a dict by id, not a {type(result).__name__}")
        absent = {str(one): one for one in ids if one not in result}
        for key in set(result).difference(ids) if absent else ():
            if str(key) in absent:  # It would be remembered as absent.
                raise UncacheableValue(
                    f"{name} was given an id as {type(absent[str(key)]).__name__}, "
                    f"and returned it as {type(key).__name__}: convert the ids before the call"
                )
        return [[result[one]] if one in result else [] for one in ids]
