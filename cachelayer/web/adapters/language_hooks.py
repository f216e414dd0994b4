"""Finding middleware that keeps the visitor's language where the cache can't see it."""

import dis
import re
import threading
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, MethodType, ModuleType

from cachelayer.serialization.introspection import cell_value

_DEPTH = 3
_FRAMEWORKS = ("asgiref", "cachelayer", "django", "flask", "werkzeug")
_names_the_header = re.compile(r"accept.language|get_language_from_request", re.IGNORECASE).search


def hides_language(hooks: Iterable[object]) -> bool:
    """Whether a hook's code names `Accept-Language`, and also a thread-local or a global that it sets."""
    for hook in hooks:
        reached = list(_reached(hook, _DEPTH, set()))
        codes = [each for each in reached if isinstance(each, CodeType)]
        words = [word for code in codes for word in (*code.co_names, *code.co_consts)]
        if any(type(word) is str and _names_the_header(word) for word in (*words, *reached)) and (
            any(issubclass(type(each), threading.local) for each in reached)
            or any(step.opname == "STORE_GLOBAL" for code in codes for step in dis.get_instructions(code))
        ):
            return True
    return False


def _reached(value: object, depth: int, seen: set[int]) -> Iterator[object]:
    """The value, its code, and what that code names. It goes by `type`, since a proxy may raise."""
    if id(value) in seen:
        return
    seen.add(id(value))
    yield value
    parts: list[object] = []
    if type(value) is MethodType:
        parts = [value.__func__]
    elif type(value) is FunctionType and depth and not _is_frameworks(value):
        codes = list(_codes(value.__code__))
        names = {name for code in codes for name in code.co_names}
        parts = [*codes, *map(value.__globals__.get, names), *map(cell_value, value.__closure__ or ())]
        modules = [each for each in parts if type(each) is ModuleType]
        parts += [vars(module).get(name) for module in modules for name in names]
        depth -= 1
    elif issubclass(type(value), type) and not _is_frameworks(value):
        parts = [part for base in value.__mro__[:-1] for part in vars(base).values()]  # type: ignore[attr-defined]
    for part in parts:
        yield from _reached(part, depth, seen)


def _codes(code: CodeType) -> Iterator[CodeType]:
    yield code
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _codes(inner)


def _is_frameworks(value: object) -> bool:
    """A wrapper may have taken the `__module__` of what it wraps, so only classes go by that."""
    if type(value) is FunctionType:
        return not value.__closure__ and _in_framework(value.__globals__.get("__name__"))
    return _in_framework(value.__module__)


def _in_framework(module: object) -> bool:
    return str(module).partition(".")[0] in _FRAMEWORKS
