"""The `tags` option, as a function of a call's arguments."""

import re
from collections.abc import Callable, Iterable
from typing import Any

from cachelayer.errors import ConfigError, UncacheableArgument
from cachelayer.serialization.names import check_entry_tags
from cachelayer.strategies.keying import Keying
from cachelayer.strategies.parameters import Arguments

Tags = Iterable[str] | Callable[..., Iterable[str]]


def make_tagger(keying: Keying, tags: Tags) -> Callable[[Arguments], list[str]]:
    parameters, name = keying.parameters, keying.parameters.function_name
    if callable(tags):
        function, _ = parameters.adapt(tags, "tags")
        return lambda arguments: check_entry_tags(function(arguments))

    templates, positions = check_entry_tags(tags), []
    for template in templates:
        for field, parameter in parameters.fields(template, "tag").items():
            if parameter in keying.declared_ignored:
                raise ConfigError(
                    f"a tag of {name} uses {parameter!r}, which is ignored: "
                    "calls that differ in it share one entry, and so one set of tags"
                )
            positions.append((field, parameters.names.index(field) if field == parameter else None))
    formats = [_by_position(template, parameters.names).format for template in templates]

    def fill_in(arguments: Arguments) -> list[str]:
        for field, index in positions:
            value = parameters.look_up(field, arguments) if index is None else arguments[index]
            if type(value) is not int and type(value) is not str and not _has_stable_text(type(value)):
                raise UncacheableArgument(
                    f"{{{field}}} in a tag of {name} is a {type(value).__name__}, which has no stable text: "
                    "name one of its attributes, or make tags= a function"
                )
        try:
            return [format_tag(*arguments) for format_tag in formats]
        except (TypeError, ValueError, LookupError) as error:
            raise UncacheableArgument(f"the tags of {name} can't be filled in: {error}") from None

    return fill_in


def _by_position(template: str, names: list[str]) -> str:
    """Turn "user:{user.id}" into "user:{0.id}"."""
    return re.sub(r"\{\{|\{(\w+)", lambda m: f"{{{names.index(m[1])}" if m[1] in names else m[0], template)


def _has_stable_text(cls: Any) -> bool:
    shows_its_address = cls.__str__ is object.__str__ and cls.__repr__ is object.__repr__
    return not (shows_its_address or issubclass(cls, set | frozenset | list | dict))
