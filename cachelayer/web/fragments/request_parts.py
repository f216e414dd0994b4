"""Which objects and attributes belong to a request, in Django, Flask and Starlette."""

import sys
from functools import lru_cache
from importlib import import_module
from typing import Any

from cachelayer.serialization.django_keys import unwrapped

PRIVATE_ATTRIBUTES = frozenset(
    {"session", "flashes", "_messages", "COOKIES", "cookies", "headers", "META", "environ", "scope"}
    | {"POST", "FILES", "body", "data", "files", "form", "json", "stream", "values", "_state", "__dict__"}
)
"""They hold secrets, or too much to compare. A fragment that reads one of them isn't stored."""
HOLDERS = frozenset({"request.resolver_match", "request.state"})
"""Their attributes count one by one."""
URL_METHODS = {
    **{name: name for name in ("get_host", "get_port", "is_secure", "build_absolute_uri")},
    **{name: name for name in ("get_full_path", "get_full_path_info", "_get_raw_host")},
    "url_for": "base_url",
}
"""They read the headers, but show only the URL. Each has the attribute that stands for what it shows."""

_USER_NAMES = ("user", "current_user", "perms")
_REQUESTS = {
    "django.http.request.HttpRequest",
    "rest_framework.request.Request",
    "starlette.requests.HTTPConnection",
    "werkzeug.wrappers.request.Request",
}
_PRIVATE_CLASSES = {
    "django.contrib.messages.storage.base.BaseStorage",
    "django.contrib.sessions.backends.base.SessionBase",
    "flask.sessions.SessionMixin",
    "starlette.middleware.sessions.Session",
}


@lru_cache(1000)
def _class_names(cls: Any) -> frozenset[str]:
    return frozenset(f"{base.__module__}.{base.__qualname__}" for base in cls.__mro__)


def is_request(value: object) -> bool:
    cls: Any = type(value)
    return not _REQUESTS.isdisjoint(_class_names(cls))


def is_private(name: str, value: object) -> bool:
    """Whether a template's variable is a CSRF token, a session or the visitor's messages."""
    cls: Any = type(value)
    return "csrf" in name or not _PRIVATE_CLASSES.isdisjoint(_class_names(cls))


def is_user(name: str, value: Any) -> bool:
    """Whether a template's variable may be the visitor. It leaves a lazy object unloaded."""
    while _is_lazy(value):
        value = vars(value).get("_wrapped")
    return name in _USER_NAMES or hasattr(type(value), "is_authenticated")


def loaded(value: Any) -> Any:
    """The object behind Django's lazy ones. A cached view wraps the user in one more of them."""
    while _is_lazy(value):
        value = unwrapped(value)
    return value


def _is_lazy(value: object) -> bool:
    cls: Any = type(value)
    return "django.utils.functional.LazyObject" in _class_names(cls)


def holders_of(request: object) -> dict[str, Any]:
    """The objects through which a block can reach its request, by the first word of a dependency."""
    holders = {"request": request} if is_request(request) else {}
    if (flask := sys.modules.get("flask")) and flask.has_request_context():
        _, own, context, _ = import_module("cachelayer.web.adapters.flask_internals").current()
        holders = {"request": own, **holders, "g": flask.g._get_current_object(), "context": context}
    return holders
