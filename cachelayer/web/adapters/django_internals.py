"""Every use of the private API of Django's requests and responses."""

from collections.abc import Callable, Hashable
from contextvars import ContextVar
from datetime import tzinfo
from functools import cache
from typing import Any

from django.contrib.messages import get_messages
from django.http import HttpRequest, HttpResponse
from django.http.request import HttpHeaders
from django.middleware.csrf import get_token
from django.urls import base as urls
from django.utils import timezone
from django.utils.functional import LazyObject, SimpleLazyObject, empty

from cachelayer.web.adapters.support import find_problem
from cachelayer.web.fingerprints.context_origins import attributes_in, variable_of
from cachelayer.web.fingerprints.objects import fingerprint_of
from cachelayer.web.http.adapter import Headers

PLAIN_ATTRIBUTES = {"path", "path_info", "script_name", "content_type", "content_params", "resolver_match"}
"""Those of a request that say nothing beyond the key, so reads of them aren't tracked."""
PLAIN_ATTRIBUTES |= {"_stream", "_read_started", "_encoding", "_post_parse_error", "POST", "FILES"}
PLAIN_ATTRIBUTES |= {"_post", "_files", "_body", "_cached_user", "_acached_user"}
PLAIN_ATTRIBUTES |= {"_dont_enforce_csrf_checks", "csrf_processing_done"}
MESSAGES = "_messages"
SENDS_CSRF_COOKIE = "CSRF_COOKIE_NEEDS_UPDATE"
_LOCALS = [
    variable_of(getattr(module, name, None))
    for module, name in ((timezone, "_active"), (urls, "_prefixes"), (urls, "_urlconfs"))
]


@cache
def problem() -> str | None:
    """Why views can't be cached with this Django, or None."""

    def shows_the_locals() -> bool:
        timezone.activate("UTC")
        urls.set_script_prefix("/a/")
        urls.set_urlconf("b")
        return list(map(_value_of, _LOCALS)) == ["UTC", "/a/", "b"]

    def flags_a_csrf_token() -> object:
        get_token(request := HttpRequest())
        return request.META[SENDS_CSRF_COOKIE]

    def keeps_messages() -> bool:
        vars(request := HttpRequest())[MESSAGES] = messages = object()
        return get_messages(request) is messages

    return find_problem(
        "django",
        {
            "time zone and URL settings": shows_the_locals,
            "CSRF flag": flags_a_csrf_token,
            "messages": keeps_messages,
            "lazy objects": lambda: vars(SimpleLazyObject(list))["_wrapped"] is empty,
            "request headers": lambda: vars(HttpHeaders({"HTTP_A": "b"}))["_store"] == {"a": ("A", "b")},
            "response headers": lambda: HttpResponse(headers={"A": "b"}).headers._store["a"] == ("A", "b"),
            "list of closers": lambda: vars(HttpResponse())["_resource_closers"] == [],
        },
    )


class TrackedHeaders(HttpHeaders):
    def __init__(self, environ: Any, show_all: Callable[[], None]) -> None:
        self._environ, self._show_all = environ, show_all

    @property
    def _store(self) -> Any:  # type: ignore[override]
        self._show_all()
        return vars(HttpHeaders(self._environ))["_store"]

    def __getitem__(self, key: str) -> Any:
        return self._environ[self.to_wsgi_name(key.replace("_", "-"))]


def active_settings() -> list[Hashable]:
    """The time zone, script prefix and URLconf that middleware has set for this request."""
    return list(map(_value_of, _LOCALS))


def _value_of(variable: ContextVar[Any]) -> Hashable:
    """A `Local`'s value. Asking the `Local` itself takes several times as long."""
    storage = variable.get(None)
    value = None if storage is None else attributes_in(storage).get("value")
    if value is None or type(value) is str:
        return value
    return (value.tzname(None) or str(value)) if isinstance(value, tzinfo) else fingerprint_of(value)


def is_unloaded(value: Any) -> bool:
    """Whether it is a lazy object, such as `request.user`, that nothing has used yet."""
    return issubclass(type(value), LazyObject) and vars(value).get("_wrapped", empty) is empty


def flags_of(response: object) -> list[tuple[str, object]]:
    """Decorators such as `xframe_options_exempt` instruct middleware through a response's attributes."""
    return [
        (name, value)
        for name, value in vars(response).items()
        if value is True or name.startswith("_csp") or (name == "_reason_phrase" and value)
    ]


def set_headers(response: Any, headers: Headers) -> None:
    """Skips the checks of the headers, which passed them when the view set them."""
    if problem():
        response.headers = type(response.headers)(headers)
    else:
        response.headers._store = {header[0].lower(): header for header in headers}


def pass_on_closers(original: Any, response: Any) -> None:
    """Have `response` close what `original` would have closed."""
    response._resource_closers = original._resource_closers
