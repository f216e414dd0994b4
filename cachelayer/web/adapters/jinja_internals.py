"""Every use of the private API of Jinja: the code that it compiles a template to."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from types import CodeType
from typing import Any

from jinja2.environment import TemplateModule
from jinja2.runtime import Macro
from jinja2.utils import missing

from cachelayer.serialization.keys import digest

_VARIABLE = re.compile(r"l_\d+_(.+)")


def closed_over(macro: object) -> dict[str, tuple[str, Any]]:
    """The variables that a macro, and the macros that it calls, get without asking their context.

    Each has its name and its value, under a key that is the same in every render. Any other
    object has none.
    """
    return dict(_closed_over(macro, "", set()))


def _closed_over(value: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, tuple[str, Any]]]:
    if type(value) not in (Macro, TemplateModule) or id(value) in seen:
        return
    seen.add(id(value))
    if type(value) is TemplateModule:
        for name, exported in vars(value).items():
            if not name.startswith("_"):
                yield f"{prefix}/{name}", (name, exported)
                yield from _closed_over(exported, f"{prefix}/{name}", seen)
        return
    function = value._func
    for local, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            if (variable := _VARIABLE.fullmatch(local)) and cell.cell_contents is not missing:
                yield f"{prefix}/{local}", (variable[1], cell.cell_contents)
                yield from _closed_over(cell.cell_contents, f"{prefix}/{local}", seen)


def digest_of_code(part: Macro | Callable[..., Any]) -> bytes:
    """Tells apart macros, or the functions that render `{% block %}`s."""
    return _digest_of((part._func if isinstance(part, Macro) else part).__code__)


@lru_cache(1000)
def _digest_of(code: CodeType) -> bytes:
    constants = tuple(_digest_of(each) if type(each) is CodeType else repr(each) for each in code.co_consts)
    return digest((code.co_code, code.co_names, code.co_freevars, constants))
