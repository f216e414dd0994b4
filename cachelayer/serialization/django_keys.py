"""Django's objects as arguments, without importing Django."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from cachelayer.serialization.types import Unsupported


def django_key(cls: type) -> Callable[[Any], list[Any]] | None:
    """What tells the instances of a class apart, if it is one of Django's."""
    for base in cls.__mro__:
        if parts_of := _KEYS.get(f"{base.__module__}.{base.__qualname__}"):
            return parts_of
    return None


def _row(instance: Any) -> list[Any]:
    if instance.pk is None:
        raise Unsupported(f"is a {instance._meta.label} that was never saved")
    with suppress(Exception):  # So that "7" and 7 are one row.
        return [
            instance._meta.label,
            instance._state.db or "default",
            instance._meta.pk.to_python(instance.pk),
        ]
    raise Unsupported(f"is a {instance._meta.label} with an invalid primary key")


def unwrapped(lazy: Any) -> Any:
    """The object behind a lazy one, such as `request.user`."""
    lazy.__class__  # noqa: B018  # Sets it up.
    return lazy._wrapped


def _lazy(value: Any) -> list[Any]:
    inner = unwrapped(value)
    parts_of = django_key(type(inner))
    return parts_of(inner) if parts_of else [inner]


_KEYS: dict[str, Callable[[Any], list[Any]]] = {
    "django.db.models.base.Model": _row,
    "django.contrib.auth.models.AnonymousUser": lambda user: [],
    "django.utils.functional.LazyObject": _lazy,
}
