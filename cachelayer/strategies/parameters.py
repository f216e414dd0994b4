"""A cached function's parameters: which of them make the key, and how they fill in its tags.

Arguments travel as a tuple with one item per parameter, `*args` and `**kwargs` each being one.
"""

import inspect
import re
from collections.abc import Callable, Hashable, Iterable
from inspect import Parameter, Signature
from string import Formatter
from typing import Any

from cachelayer.config import reject_unknown
from cachelayer.core.keys import UNKEYABLE, freeze, freeze_argument
from cachelayer.core.names import check_entry_tags
from cachelayer.errors import ConfigError, UncacheableArgument

Arguments = tuple[Any, ...]
Tags = Iterable[str] | Callable[..., Iterable[str]]

DEFAULT = ("default",)
"""Stands in the key for a default that can't be keyed, such as a sentinel."""
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


class Parameters:
    def __init__(
        self,
        function_name: str,
        signature: Signature,
        ignore: Iterable[str],
        key: str | Callable[..., Any] | None,
    ) -> None:
        self.function_name = function_name
        self.signature = signature
        self.all = list(signature.parameters.values())
        self.names = list(signature.parameters)
        if isinstance(ignore, str) or not isinstance(ignore, Iterable):
            raise ConfigError("ignore must be a list of parameter names, such as ignore=['db']")
        self._declared_ignored = list(map(str, ignore))
        self._check_known(self._declared_ignored, "ignore")

        self.key_function: Callable[[Arguments], Any] | None = None
        used = self.names
        if isinstance(key, str):
            fields = self._fields(key, "key")
            if not fields and self.names:
                raise ConfigError(f"key={key!r} names no parameter, so all calls would share one entry")
            used = [_root(field) for field in fields]
            self.key_function = lambda arguments: tuple(self._look_up(field, arguments) for field in fields)
        elif callable(key):
            self.key_function, used = self._adapt(key, "key")
        elif key is not None:
            raise ConfigError("key must be a function of the arguments, or a template such as '{user.id}'")
        self.ignored = [name for name in self.names if name in self._declared_ignored or name not in used]
        self.keyed = [parameter for parameter in self.all if parameter.name not in self.ignored]

    def bind(self, args: Arguments, kwargs: dict[str, Any]) -> Arguments:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def bind_without_ignored(self, args: Arguments, kwargs: dict[str, Any], bound: int = 0) -> Arguments:
        """Bind the arguments of `invalidate`, of which the first `bound` are the method's own."""
        for index, parameter in enumerate(self.all[: len(args)]):
            if (
                index >= bound
                and parameter.name in self.ignored
                and len(args) < len(self.all)
                and self._any_keyed_after(index)
            ):
                example = ", ".join(f"{p.name}=..." for p in self.keyed)
                raise TypeError(
                    f"{self.function_name} ignores {parameter.name!r}, so use keywords: ({example})"
                )
        if self.names[:1] == ["cls"] and args and not isinstance(args[0], type):
            raise TypeError(f"{self.function_name} is a class method: pass the class as the first argument")
        given = self.signature.bind_partial(*args, **kwargs)
        given.apply_defaults()
        if missing := [p.name for p in self.keyed if p.name not in given.arguments]:
            raise TypeError(f"{self.function_name} needs the argument {missing[0]!r} to find its entry")
        return tuple(given.arguments.get(name) for name in self.names)

    def _any_keyed_after(self, index: int) -> bool:
        return any(parameter.name not in self.ignored for parameter in self.all[index:])

    def local_key(self, arguments: Arguments) -> Hashable:
        """The frozen arguments. The compiled wrapper computes the same, faster."""
        if self.key_function:
            cure = "Return strings, numbers or tuples."
            return freeze_argument(
                self.key_function(arguments), f"what key= gave for {self.function_name}", cure
            )
        frozen = tuple(self._freeze(p, arguments[self.names.index(p.name)]) for p in self.keyed)
        return frozen[0] if len(frozen) == 1 else frozen

    def _freeze(self, parameter: Parameter, value: Any) -> Hashable:
        if value is parameter.default and has_unkeyable_default(parameter):
            return DEFAULT
        cure = (
            f"If the result doesn't depend on it, add ignore=[{parameter.name!r}]. "
            "Otherwise give its class a __cache_key__ method, or use key=."
        )
        value = sorted(value.items()) if parameter.kind is Parameter.VAR_KEYWORD else value
        return freeze_argument(value, f"the argument {parameter.name!r} of {self.function_name}", cure)

    def spread(self, arguments: Arguments) -> tuple[list[Any], dict[str, Any]]:
        """The way back to `*args, **kwargs`."""
        bound = inspect.BoundArguments(self.signature, dict(zip(self.names, arguments, strict=True)))
        return list(bound.args), bound.kwargs

    def tagger(self, tags: Tags) -> Callable[[Arguments], list[str]]:
        """Turn the `tags` option into a function of the arguments, which gives tags within the limits."""
        if callable(tags):
            function, _ = self._adapt(tags, "tags")
            return lambda arguments: check_entry_tags(function(arguments))
        templates = check_entry_tags(tags)
        fields = [field for template in templates for field in self._fields(template, "tag")]
        for field in fields:
            if _root(field) in self._declared_ignored:
                raise ConfigError(
                    f"a tag of {self.function_name} uses {_root(field)!r}, which is ignored: "
                    "calls that differ in it share one entry, and so one set of tags"
                )
        positions = [(field, self.names.index(_root(field)), field in self.names) for field in fields]
        formats = [self._by_position(template).format for template in templates]

        def fill_in(arguments: Arguments) -> list[str]:
            for field, index, is_whole in positions:
                value = arguments[index] if is_whole else self._look_up(field, arguments)
                if type(value) is not int and type(value) is not str:
                    self._check_has_text(field, value)
            try:
                return [format_tag(*arguments) for format_tag in formats]
            except (TypeError, ValueError, LookupError) as error:
                raise UncacheableArgument(
                    f"the tags of {self.function_name} can't be filled in: {error}"
                ) from None

        return fill_in

    def _by_position(self, template: str) -> str:
        """Turn "user:{user.id}" into "user:{0.id}"."""
        return re.sub(
            r"\{\{|\{(\w+)",
            lambda match: f"{{{self.names.index(match[1])}" if match[1] in self.names else match[0],
            template,
        )

    def _check_has_text(self, field: str, value: object) -> None:
        cls: Any = type(value)
        if isinstance(value, set | frozenset | list | dict) or (cls.__str__, cls.__repr__) == (
            object.__str__,
            object.__repr__,
        ):
            raise UncacheableArgument(
                f"{{{field}}} in a tag of {self.function_name} is a {cls.__name__}, which has no stable "
                "text: name one of its attributes, or make tags= a function"
            )

    def _look_up(self, field: str, arguments: Arguments) -> Any:
        try:
            return Formatter().get_field(field, (), dict(zip(self.names, arguments, strict=True)))[0]
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise UncacheableArgument(
                f"{{{field}}} can't be filled in for {self.function_name}: {error!r}"
            ) from None

    def _fields(self, template: str, what: str) -> list[str]:
        try:
            parts = [part for part in Formatter().parse(template) if part[1] is not None]
        except ValueError as error:
            raise ConfigError(f"the {what} template {template!r} is malformed: {error}") from None
        fields = [field or "" for _, field, _, _ in parts]
        if not all(re.fullmatch(r"[^\W\d]\w*(\.\w+|\[[^]]+\])*", field) for field in fields):
            raise ConfigError(
                f"the {what} template {template!r} must name parameters, as in 'user:{{user_id}}'"
            )
        if any(conversion not in (None, "r", "s", "a") for _, _, _, conversion in parts):
            raise ConfigError(f"the {what} template {template!r} has an unknown conversion")
        self._check_known(map(_root, fields), f"the {what} template {template!r}")
        return fields

    def _adapt(
        self, function: Callable[..., Any], option: str
    ) -> tuple[Callable[[Arguments], Any], list[str]]:
        """Call a user's function with the arguments that it names, or else with all of them."""
        try:
            signature = inspect.signature(function)
        except ValueError:  # Some built-ins have none.
            signature = self.signature.replace(parameters=[Parameter("_", Parameter.VAR_POSITIONAL)])
        wanted = signature.parameters.values()
        if all(p.name in self.names and p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in wanted):
            positions = [(p.name, self.names.index(p.name)) for p in wanted]
            return lambda arguments: function(**{name: arguments[i] for name, i in positions}), [
                p.name for p in wanted
            ]
        try:
            args, kwargs = self.spread(tuple({} if p.kind in _VARIADIC else None for p in self.all))
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ConfigError(
                f"{option}= can't take the arguments of {self.function_name}: {error}"
            ) from None

        def with_all(arguments: Arguments) -> Any:
            args, kwargs = self.spread(arguments)
            return function(*args, **kwargs)

        return with_all, self.names

    def _check_known(self, names: Iterable[str], where: str) -> None:
        try:
            reject_unknown(names, self.names, "parameter")
        except ConfigError as error:
            raise ConfigError(f"{where} doesn't fit {self.function_name}: {error}") from None


def has_unkeyable_default(parameter: Parameter) -> bool:
    try:
        freeze(parameter.default)
    except UNKEYABLE:
        return True
    return False


def _root(field: str) -> str:
    return re.split(r"[.\[]", field)[0]
