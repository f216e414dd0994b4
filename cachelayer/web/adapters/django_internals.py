"""Every use of the private API of Django's requests, responses, handlers and decorators."""

import dis
import inspect
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import tzinfo
from functools import cache, partial
from types import CellType, FrameType, FunctionType
from typing import Any

from django.contrib.messages import get_messages
from django.core.handlers.base import BaseHandler
from django.http import HttpRequest, HttpResponse
from django.http.request import HttpHeaders
from django.middleware import csrf
from django.middleware.csrf import get_token
from django.urls import base as urls
from django.utils import timezone
from django.utils.functional import LazyObject, SimpleLazyObject, empty

from cachelayer.serialization.introspection import cell_value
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
CSRF_SECRET, SENDS_CSRF_COOKIE = "CSRF_COOKIE", "CSRF_COOKIE_NEEDS_UPDATE"
TOKEN_LENGTH = 64
_TOKEN_LETTERS = getattr(csrf, "CSRF_ALLOWED_CHARS", "").encode()
_key_readers: dict[int, Callable[[], object]] = {}
"""By the id of a session. An attribute would become part of the session's fingerprint."""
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

    def masks_the_secret() -> bool:
        token = get_token(request := HttpRequest())
        return len(token) == TOKEN_LENGTH and is_token_for(token.encode(), request.META[CSRF_SECRET])

    def keeps_messages() -> bool:
        vars(request := HttpRequest())[MESSAGES] = messages = object()
        return get_messages(request) is messages

    return find_problem(
        "django",
        {
            "time zone and URL settings": shows_the_locals,
            "CSRF flag": flags_a_csrf_token,
            "CSRF tokens": masks_the_secret,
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


def discard(response: Any) -> None:
    """Close the response's files. Its own `close` would also end the request."""
    for close in response._resource_closers:
        close()


def is_token_for(token: bytes, secret: str) -> bool:
    """A token is a random mask, followed by the sum of the mask and the secret."""
    index, half = _TOKEN_LETTERS.index, TOKEN_LENGTH // 2
    for position, letter in enumerate(secret.encode()):
        if _TOKEN_LETTERS[index(token[half + position]) - index(token[position])] != letter:
            return False
    return True


def is_csrf_step(frame: FrameType, name: str) -> bool:
    """Whether the frame runs this function of Django's CSRF code, and not for a subclass of the app's."""
    if frame.f_code.co_name != name or frame.f_globals is not vars(csrf):
        return False
    return name == "get_token" or type(frame.f_locals["self"]).__module__.startswith(
        ("django.", "rest_framework.")
    )


def is_result_discarded(frame: FrameType) -> bool:
    """Whether the frame's call is a statement of its own, as `get_token` is in `ensure_csrf_cookie`."""
    caller = frame.f_back
    following = caller.f_code.co_code[caller.f_lasti + 2 :: 2] if caller else b""
    return next((step for step in following if step != dis.opmap["CACHE"]), None) == dis.opmap["POP_TOP"]


@contextmanager
def tracking_session_key(session: Any, on_read: Callable[[], object]) -> Iterator[None]:
    cls: Any = type(session)
    outer = _key_readers.get(id(session))
    _key_readers[id(session)] = lambda: (on_read(), outer and outer())
    if outer is None:
        session.__class__ = _key_tracking_subclass(cls)
    try:
        yield
    finally:
        if outer is None:
            session.__class__ = cls
            del _key_readers[id(session)]
        else:
            _key_readers[id(session)] = outer


@cache
def _key_tracking_subclass(cls: Any) -> type:
    def read(session: object) -> object:
        _key_readers.get(id(session), bool)()
        return cls._session_key.fget(session)

    # The class's name is part of the salt with which a session is signed.
    names = {"__module__": cls.__module__, "__qualname__": cls.__qualname__}
    keys = {"session_key": property(read), "_session_key": property(read, cls._session_key.fset)}
    return type(cls.__name__, (cls,), names | keys)


def can_track_session_key(session: object) -> bool:
    return isinstance(getattr(type(session), "_session_key", None), property)


def handler_behind(get_response: Any) -> Any:
    """The handler, if `get_response` leads straight to its views and not to other middleware."""

    def is_handlers(function: object) -> bool:
        return isinstance(getattr(function, "__self__", None), BaseHandler)

    innermost = inspect.unwrap(get_response, stop=is_handlers)
    return innermost.__self__ if is_handlers(innermost) else None


def template_middleware(handler: Any, is_async: bool) -> list[Any]:
    """Each `process_template_response`, in the order in which the handler calls them."""
    return [handler.adapt_method_mode(is_async, each) for each in handler._template_response_middleware]


def _captured(function: Any) -> dict[str, Any]:
    if type(function) is not FunctionType:
        return {}
    return dict(zip(function.__code__.co_freevars, map(cell_value, function.__closure__ or ()), strict=True))


def _captured_by(function: Any, modules: tuple[str, ...], name: str) -> Any:
    is_theirs = type(function) is FunctionType and function.__globals__.get("__name__") in modules
    return _captured(function).get(name) if is_theirs else None


def class_of(view: Any) -> Any:
    """The class, if the view is the very function that `as_view` made."""
    return _captured_by(view, ("django.views.generic.base", "rest_framework.viewsets"), "cls")


def wrapped_by(view: Any) -> Any:
    """The function inside a decorator's wrapper, or inside the handler that `api_view` made."""
    if isinstance(view, partial):
        return view.func
    if inner := _captured_by(view, ("rest_framework.decorators",), "func") or getattr(
        view, "__wrapped__", None
    ):
        return inner
    # A decorator without `functools.wraps`. A function that is mistaken for one only runs in part on a hit.
    views = callables_in(view)
    return views[0] if len(views) == 1 and takes_a_request(views[0]) else None


def callables_in(function: Any) -> list[Any]:
    """What the function has captured that could be another view."""
    return [each for each in _captured(function).values() if each is not function and may_be_view(each)]


def may_be_view(value: object) -> bool:
    return callable(value) and not issubclass(type(value), type) and bool(_parameters(value))


def takes_a_request(value: object) -> bool:
    return type(value) is FunctionType and "request" in _parameters(value)[:2]


def _parameters(function: Any) -> list[str]:
    try:
        return list(inspect.signature(function).parameters)
    except (TypeError, ValueError, NameError):  # The last comes from an annotation, since Python 3.14.
        return list(function.__code__.co_varnames) if type(function) is FunctionType else []


def middleware_in(wrapper: Any) -> Any:
    """The middleware, if the wrapper is from `decorator_from_middleware`."""
    first_step = _captured_by(wrapper, ("django.utils.decorators",), "_pre_process_request")
    return _captured(first_step).get("middleware")


def decorators_in(wrapper: Any) -> list[Any]:
    """The decorators, if the wrapper is from `method_decorator`."""
    return list(_captured_by(wrapper, ("django.utils.decorators",), "decorators") or ())


def middleware_class_in(decorator: Any) -> Any:
    """The class, if the decorator is from `decorator_from_middleware`."""
    return _captured_by(decorator, ("django.utils.decorators",), "middleware_class")


def with_replaced(function: Any, old: object, new: Any) -> Any:
    """A copy of a wrapper that has captured `new` in place of `old`. None if it hasn't captured `old`."""
    if isinstance(function, partial):
        vars(filled := partial(new, *function.args, **function.keywords)).update(vars(function))
        return filled
    if not any(value is old for value in _captured(function).values()):
        return None
    cells = tuple(CellType(new) if cell_value(cell) is old else cell for cell in function.__closure__)
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, cells)
    copy.__kwdefaults__ = function.__kwdefaults__
    for name in ("__module__", "__name__", "__qualname__"):
        setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    return copy
