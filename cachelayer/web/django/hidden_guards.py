"""Finding the guards that only a view's own code runs, and that a hit would therefore skip."""

from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from django.views import View

from cachelayer.web.adapters import django_internals as internals
from cachelayer.web.adapters.django_layers import is_djangos, layers
from cachelayer.web.django.guards import handler_name

_OPERANDS = "op1_class", "op2_class"
_UNGUARDING = "django.views.decorators.", "django.middleware.", "django.utils.decorators"
"""The modules whose decorators, such as `csrf_protect`, refuse nobody a page."""


def hides_guards(view: Any) -> bool:
    *_, inner = layers(view)
    if str(getattr(inner, "__module__", "")).startswith("ninja."):  # It authenticates inside its one view.
        return True
    if cls := internals.class_of(inner):
        *_, handler = layers(getattr(cls, handler_name(inner), bool))
        return _checks_objects(inner, cls) or _hands_over(handler, cls)
    if isinstance(inner, MethodType):
        return _hands_over(inner.__func__, inner.__self__)
    return (
        _hands_over(inner, None) if type(inner) is FunctionType else _hands_over(type(inner).__call__, inner)
    )


def _checks_objects(view: Any, cls: Any) -> bool:
    """Whether REST framework may check permissions on an object, which the handler looks up."""
    name = handler_name(view)
    is_list = name == "list" or (name == "get" and hasattr(cls, "list") and not hasattr(cls, "retrieve"))
    if is_list or not hasattr(cls, "check_object_permissions"):
        return False
    permissions = getattr(view, "initkwargs", {}).get("permission_classes", cls.permission_classes)
    methods = cls.get_permissions, cls.check_object_permissions
    is_fixed = all(each.__module__ == "rest_framework.views" for each in methods)
    return not is_fixed or not isinstance(permissions, list | tuple) or any(map(_is_for_objects, permissions))


def _is_for_objects(permission: Any) -> bool:
    if hasattr(permission, "op1_class"):  # As in `A | B`, or `~A`.
        return any(_is_for_objects(getattr(permission, name, permission.op1_class)) for name in _OPERANDS)
    check = getattr(permission, "has_object_permission", None)
    return getattr(check, "__qualname__", "") != "BasePermission.has_object_permission"


def _hands_over(function: Any, owner: Any) -> bool:
    """Whether it may pass the request to a view that it holds, or to one with guards that it names."""
    held = internals.callables_in(function)
    if not isinstance(owner, type):
        own = getattr(owner, "__dict__", {})
        held += [own[name] for name in _names_in(function) if internals.may_be_view(own.get(name))]
    pending, seen = [(function, owner)], {function}
    while pending and not held:
        for named, its_owner in _named_by(*pending.pop()):
            *wrappers, inner = layers(named)
            if _is_view_class(inner) or internals.class_of(inner):
                return True
            if inner is function or not internals.takes_a_request(inner):  # Its own decorators do run.
                continue
            if not all(is_djangos(each, _UNGUARDING) for each in wrappers):
                return True
            if inner not in seen:
                seen.add(inner)
                pending.append((inner, its_owner))
    return bool(held)


def _named_by(function: Any, owner: Any) -> Iterator[tuple[Any, Any]]:
    """The functions and view classes that the code may call, each with what its `self` would be."""
    names = _names_in(function)
    found = [function.__globals__.get(name) for name in names]
    found += [vars(each).get(name) for each in found if type(each) is ModuleType for name in names]
    for each in found:
        if type(each) is FunctionType or ("as_view" in names and _is_view_class(each)):
            yield each, None
    for base in (owner if isinstance(owner, type) else type(owner)).__mro__:
        yield from ((vars(base)[name], owner) for name in names if type(vars(base).get(name)) is FunctionType)


def _is_view_class(value: Any) -> bool:
    return issubclass(type(value), type) and issubclass(value, View)


def _names_in(function: Any) -> set[str]:
    def names(code: CodeType) -> set[str]:
        return set(code.co_names).union(*(names(each) for each in code.co_consts if type(each) is CodeType))

    return names(function.__code__) if type(function) is FunctionType else set()
