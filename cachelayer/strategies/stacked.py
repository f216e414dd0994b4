"""Caching a function that other decorators have wrapped.

`functools.wraps` claims the inner function's signature, but the wrapper may add arguments, take its own, or
look at how they were passed. So it gets the caller's arguments exactly as given, and unless it only hands
its keywords on, each spelling of a call keeps a value of its own. One invalidation reaches them all.
"""

import dis
import inspect
from collections.abc import Callable, Hashable
from functools import partial
from itertools import pairwise
from typing import Any

from cachelayer.errors import UncacheableArgument
from cachelayer.local.entries import Source
from cachelayer.local.tier import LocalTier
from cachelayer.serialization.keys import freeze_argument
from cachelayer.strategies.identity import layers_of
from cachelayer.strategies.keying import Keying
from cachelayer.strategies.wrapper import compile_binder

LookUp = Callable[[tuple[Any, ...], dict[str, Any]], tuple[Hashable, tuple[Any, ...]]]

_CURE = "If a decorator below @cache.cached adds an argument, put that decorator above it instead."


def is_stacked(function: Callable[..., Any]) -> bool:
    return hasattr(function, "__wrapped__")


def stacked_look_up(function: Callable[..., Any], keying: Keying) -> LookUp:
    parameters, bind = keying.parameters, compile_binder(keying)
    name, names = parameters.function_name, set(parameters.names)
    takes_any_keyword = any(p.kind is p.VAR_KEYWORD for p in parameters.all)
    wrappers = list(layers_of(function))[:-1]
    minds_spelling = not all(map(_hands_keywords_on, wrappers))
    positional = [p.name for p in parameters.all if p.kind <= p.VAR_POSITIONAL]
    may_shift = not all(map(_hands_positionals_on, wrappers))
    ignored = [positional.index(name) for name in keying.declared_ignored if may_shift and name in positional]
    has_rest = any(p.kind is p.VAR_POSITIONAL for p in parameters.all)

    def look_up(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, tuple[Any, ...]]:
        spelling: Hashable = (len(args), *sorted(kwargs)) if minds_spelling else ()
        if kwargs and not (takes_any_keyword or names.issuperset(kwargs)):  # The wrapper's own.
            own = sorted(item for item in kwargs.items() if item[0] not in names)
            spelling = spelling, freeze_argument(own, f"a keyword of {name}", _CURE)
            kwargs = {keyword: value for keyword, value in kwargs.items() if keyword in names}
        for index in ignored if has_rest or len(args) < len(positional) else ():
            if index < len(args) and type(args[index]) in (int, str):  # More likely an id than a session.
                raise UncacheableArgument(
                    f"{name} was given a {type(args[index]).__name__} for {positional[index]!r}, "
                    f"which is ignored. {_CURE} Otherwise pass it by keyword."
                )
        try:
            key, facet, arguments = bind(*args, **kwargs)
        except UncacheableArgument:
            raise
        except TypeError as error:
            raise TypeError(f"{error}. {_CURE}") from None
        return (key, (facet, spelling)), arguments

    return look_up


def wrap_stacked(
    function: Callable[..., Any],
    look_up: LookUp,
    tier: LocalTier,
    source: Source,
    miss: Callable[..., Any],
    is_async: bool,
) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        key, arguments = look_up(args, kwargs)
        entry = tier.hit(source, key)
        return entry.take() if entry else miss(key, arguments, partial(function, *args, **kwargs))

    async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
        key, arguments = look_up(args, kwargs)
        entry = tier.hit(source, key)
        return entry.take() if entry else await miss(key, arguments, partial(function, *args, **kwargs))

    return async_wrapper if is_async else wrapper


def _hands_keywords_on(wrapper: Any) -> bool:
    if not inspect.isfunction(wrapper) or wrapper.__defaults__ or wrapper.__kwdefaults__:
        return False
    return _is_only_used_by(wrapper, inspect.getargs(wrapper.__code__).varkw, "DICT_MERGE")


def _hands_positionals_on(wrapper: Any) -> bool:
    return inspect.isfunction(wrapper) and _is_only_used_by(
        wrapper, inspect.getargs(wrapper.__code__).varargs, "BUILD_MAP"
    )


def _is_only_used_by(wrapper: Any, variable: str | None, instruction: str) -> bool:
    """Recognises `f(*args, **kwargs)` in bytecode. Any other form gets the safe answer."""
    for this, following in pairwise(dis.get_instructions(wrapper)):
        mentioned = this.argval if isinstance(this.argval, tuple) else (this.argval,)
        if variable in mentioned and this.opname != "LOAD_CONST" and following.opname != instruction:
            return False
    return variable is not None
