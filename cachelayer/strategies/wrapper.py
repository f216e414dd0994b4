"""The local hit: a wrapper compiled for the function's own signature.

Python then binds keywords and defaults itself, and a hit is a clock check, a dict look-up and a count.
Only parameter names, which are identifiers, enter the source text.
"""

from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Any

from cachelayer.core import keys, loads
from cachelayer.core.calls import Source
from cachelayer.core.local import LocalTier
from cachelayer.strategies.keying import DEFAULT, Keying, has_unkeyable_default

# Every name starts with _cl_, so that no parameter shadows it.
_TEMPLATE = """\
{async_}def wrapper{signature}:
    if {all_simple}:
        _cl_key = {simple_key}
    else:
        try:
            _cl_key = {key}
        except _cl_unkeyable:
            _cl_key = _cl_local_key({arguments})
    if (_cl_now := _cl_clock()) < _cl_tier.trusted_until:
        _cl_entry = _cl_get(_cl_key)
        if _cl_entry is not None and _cl_now < _cl_entry.until and not (_cl_running and _cl_load()):
            _cl_entry.hits += 1
            if _cl_entry.copy is None:
                return _cl_entry.value
            return _cl_entry.copy(_cl_entry.value)
    if _cl_running and (_cl_entry := _cl_tier.hit(_cl_source, _cl_key)):
        return _cl_entry.take()
    return {await_}_cl_miss(_cl_key, {arguments})
"""
_FREEZE = "({0} if (_cl_t := _cl_type({0})) in _cl_plain else _cl_freezers[_cl_t]({0}))"
_IS_SIMPLE = "(_cl_type({0}) is _cl_int or _cl_type({0}) is _cl_str)"


def compile_wrapper(
    keying: Keying, tier: LocalTier, source: Source, miss: Callable[..., Any], is_async: bool
) -> Callable[..., Any]:
    parameters = keying.parameters
    arguments = "(" + "".join(f"{name}, " for name in parameters.names) + ")"
    keyed = [parameter.name for parameter in keying.keyed]
    if keying.key_function:
        all_simple, key = "False", f"_cl_local_key({arguments})"
    else:
        all_simple = " and ".join(map(_IS_SIMPLE.format, keyed)) or "True"
        key = f"({', '.join(map(_frozen, keying.keyed))})"
    bare = Signature([p.replace(default=p.empty, annotation=p.empty) for p in parameters.all])
    text = _TEMPLATE.format(
        async_="async " * is_async,
        await_="await " * is_async,
        signature=bare,
        all_simple=all_simple,
        simple_key=f"({', '.join(keyed)})",
        key=key,
        arguments=arguments,
    )
    defaults = {p.name: p.default for p in parameters.all if p.default is not p.empty}
    helpers = {
        "clock": tier.clock,
        "tier": tier,
        "source": source,
        "get": source.table.get,
        "running": loads.running,
        "load": loads.current.get,
        "miss": miss,
        "local_key": keying.local_key,
        "unkeyable": keys.UNKEYABLE,
        "plain": keys.PLAIN,
        "freezers": keys.freezers,
        "defaults": defaults,
        "default": DEFAULT,
        **{builtin.__name__: builtin for builtin in (type, int, str, sorted)},
    }
    namespace: dict[str, Any] = {f"_cl_{name}": helper for name, helper in helpers.items()}
    exec(compile(text, f"<cached {parameters.function_name!a}>", "exec"), namespace)
    wrapper: Callable[..., Any] = namespace["wrapper"]
    by_keyword = {p.name for p in parameters.all if p.kind is p.KEYWORD_ONLY}
    wrapper.__defaults__ = tuple(value for name, value in defaults.items() if name not in by_keyword)
    wrapper.__kwdefaults__ = {name: value for name, value in defaults.items() if name in by_keyword}
    return wrapper


def _frozen(parameter: Parameter) -> str:
    name = parameter.name
    if parameter.kind is Parameter.VAR_KEYWORD:
        return _FREEZE.format(f"_cl_sorted({name}.items())")
    if has_unkeyable_default(parameter):
        return f"(_cl_default if {name} is _cl_defaults[{name!r}] else {_FREEZE.format(name)})"
    return _FREEZE.format(name)
