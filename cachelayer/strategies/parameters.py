"""A cached function's parameters, and the user's templates and functions over them.

Arguments travel as a tuple with one item per parameter, `*args` and `**kwargs` each being one.
"""

import functools
import inspect
import linecache
import re
from collections.abc import Callable, Iterable
from inspect import Parameter
from itertools import takewhile
from string import Formatter
from typing import Any, Literal

from cachelayer.config import reject_unknown
from cachelayer.errors import ConfigError, UncacheableArgument

Arguments = tuple[Any, ...]
Owner = Literal["instance", "class"] | None

_FIELD = re.compile(r"([^\W\d]\w*)(\.\w+|\[[^]]+\])*")
_ANY_ARGUMENTS = inspect.signature(lambda *args, **kwargs: None)


class Parameters:
    def __init__(self, function: Callable[..., Any], function_name: str) -> None:
        self.signature = _signature_of(function)
        self.function_name = function_name
        self.all = list(self.signature.parameters.values())
        self.names = list(self.signature.parameters)
        self.all_positional = all(p.kind <= Parameter.POSITIONAL_OR_KEYWORD for p in self.all)
        self.owner = _owner(function, self.all[0]) if self.all else None
        """What the first parameter is, in a method."""

    def bind(self, args: Arguments, kwargs: dict[str, Any]) -> Arguments:
        bound = self.signature.bind(*args, **kwargs)
        bound.apply_defaults()
        return tuple(bound.arguments.values())

    def by_name(self, arguments: Arguments) -> dict[str, Any]:
        return dict(zip(self.names, arguments, strict=True))

    def call(self, function: Callable[..., Any], arguments: Arguments) -> Any:
        bound = inspect.BoundArguments(self.signature, self.by_name(arguments))
        return function(*bound.args, **bound.kwargs)

    def check_known(self, names: Iterable[str], where: str) -> None:
        try:
            reject_unknown(names, self.names, "parameter")
        except ConfigError as error:
            raise ConfigError(f"{where} doesn't fit {self.function_name}: {error}") from None

    def adapt(
        self, function: Callable[..., Any], option: str
    ) -> tuple[Callable[[Arguments], Any], list[str]]:
        """Have a user's function called with the parameters that it names, or else with all. Return which."""
        try:
            signature = inspect.signature(function)
        except ValueError:  # Some built-ins have none.
            return lambda arguments: self.call(function, arguments), self.names
        wanted = signature.parameters
        by_keyword = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
        if all(name in self.names and wanted[name].kind in by_keyword for name in wanted):
            positions = [(name, self.names.index(name)) for name in wanted]
            return lambda arguments: function(**{name: arguments[i] for name, i in positions}), list(wanted)
        try:
            self.call(signature.bind, tuple({} for _ in self.all))
        except TypeError as error:
            raise ConfigError(
                f"{option}= can't take the arguments of {self.function_name}: {error}"
            ) from None
        return lambda arguments: self.call(function, arguments), self.names

    def fields(self, template: str, what: str) -> dict[str, str]:
        """Check a template, and return each of its fields, such as "user.id", with the field's parameter."""
        where = f"the {what} template {template!r}"
        try:
            parts = [(field, how) for _, field, _, how in Formatter().parse(template) if field is not None]
        except ValueError as error:
            raise ConfigError(f"{where} is malformed: {error}") from None
        fields = {}
        for field, conversion in parts:
            match = _FIELD.fullmatch(field)
            if match is None or conversion not in (None, "r", "s", "a"):
                raise ConfigError(f"{where} must name parameters, as in 'user:{{user_id}}'")
            fields[field] = match[1]
        self.check_known(fields.values(), where)
        return fields

    def look_up(self, field: str, arguments: Arguments) -> Any:
        try:
            return Formatter().get_field(field, (), self.by_name(arguments))[0]
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise UncacheableArgument(
                f"{{{field}}} can't be filled in for {self.function_name}: {error!r}"
            ) from None


def _signature_of(function: Callable[..., Any]) -> inspect.Signature:
    if isinstance(function, functools.partial):
        # Django's method_decorator marks a partial as wrapping the method, whose `self` it has bound.
        function = functools.partial(function.func, *function.args, **function.keywords)
    try:
        return inspect.signature(function)
    except ValueError:  # Some built-ins have none.
        return _ANY_ARGUMENTS


def _owner(function: Callable[..., Any], first: Parameter) -> Owner:
    if first.kind > Parameter.POSITIONAL_OR_KEYWORD or hasattr(function, "__objclass__"):  # As str.upper has.
        return None
    if first.name in ("self", "cls"):
        return "instance" if first.name == "self" else "class"
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or code.co_varnames[:1] != (first.name,):
        return None
    scope = code.co_qualname.rpartition(".")[0]
    if not scope or scope.endswith(">"):  # It isn't defined in a class.
        return None
    # A decorator above ours has not run yet, so only the source tells a method from a static method.
    lines = linecache.getlines(code.co_filename)[code.co_firstlineno - 1 :]
    decorators = "".join(takewhile(lambda line: not re.match(r"\s*(async\s+)?def\s", line), lines))
    if not decorators.lstrip().startswith("@") or re.search(r"@[\w.]*static", decorators):
        return None
    return "class" if re.search(r"@[\w.]*class_?(method|property)", decorators) else "instance"
