"""A request to Django, or to Django REST framework."""

import inspect
import re
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from asgiref.sync import sync_to_async
from django.core.exceptions import BadRequest, PermissionDenied, SuspiciousOperation
from django.http import Http404, HttpRequest, HttpResponse, QueryDict
from django.http.request import HttpHeaders
from django.utils import timezone, translation
from django.utils.functional import LazyObject, SimpleLazyObject, cached_property, empty

from cachelayer.web.environ import EnvironVisit
from cachelayer.web.portraits import portrait
from cachelayer.web.scope import watched_scope
from cachelayer.web.visit import Headers, Reply
from cachelayer.web.watching import ABSENT, SESSION, Watch, disguised, watched_session

_PLAIN = {"path", "path_info", "script_name", "content_type", "content_params", "resolver_match", "session"}
_PLAIN |= {"_stream", "_read_started", "_encoding", "_post_parse_error", "_dont_enforce_csrf_checks"}
_PLAIN |= {
    "POST",
    "FILES",
    "_post",
    "_files",
    "_body",
    "_cached_user",
    "_acached_user",
    "csrf_processing_done",
}
_USER, _MESSAGES = "request.user", "request._messages"
_SENDS_CSRF_COOKIE = "CSRF_COOKIE_NEEDS_UPDATE"
_STATUSES = ((Http404, 404), (PermissionDenied, 403), (BadRequest, 400), (SuspiciousOperation, 400))


class _Headers(HttpHeaders):
    def __init__(self, environ: Any) -> None:
        super().__init__(environ)
        self._environ = environ

    def __getitem__(self, key: str) -> Any:
        return self._environ[self.to_wsgi_name(key.replace("_", "-"))]


class DjangoVisit(EnvironVisit):
    plumbing: tuple[type, ...] = (HttpRequest,)

    def __init__(self, request: Any, is_async: bool) -> None:
        self.request = self._plain_request = request
        self._is_async, self._attributes = is_async, vars(request)
        self.environ = environ = request.META
        self.headers, self.method, self.path = environ.items(), request.method, request.path
        query = environ.get("QUERY_STRING", "")
        self.query = query.encode().decode("latin-1") if "scope" in self._attributes else query
        self.path_params = request.resolver_match.kwargs if request.resolver_match else {}
        locale = translation.get_language(), timezone.get_current_timezone_name()
        self.place = request.scheme, self.server(), self.path, *locale
        # A user that nothing has asked for would cost a query. If the view does ask, it is noted then.
        user = self._attributes.get("user")
        if user is not None and not _is_unloaded(user) and getattr(user, "is_authenticated", True):
            self.identity = self.portray(_USER, user) or ()

    @cached_property
    def _cookies(self) -> Any:
        return self._plain_request.COOKIES

    def look_up(self, fact: str) -> object:
        if fact == SESSION or fact.startswith("request."):
            return self._attributes.get(fact.removeprefix("request."), ABSENT)
        if fact.startswith("cookie:"):
            return self._cookies.get(fact[7:])
        if fact.startswith("scope."):
            return self._attributes.get("scope", {}).get(fact[6:], ABSENT)
        return super().look_up(fact)

    def portray(self, fact: str, value: Any) -> Hashable:
        if value is ABSENT:
            return value
        if fact == _USER and (user := portrait(value)):
            return user, *(
                bool(getattr(value, flag, False)) for flag in ("is_active", "is_staff", "is_superuser")
            )
        return portrait(
            dict(value.items()) if fact == SESSION else len(value) if fact == _MESSAGES else value
        )

    async def digest_of(self, facts: Mapping[str, object]) -> bytes:
        may_query = SESSION in facts or _MESSAGES in facts or any(map(_is_unloaded, facts.values()))
        return await self._run(lambda: self.digest_now(facts), may_query)  # type: ignore[no-any-return]

    async def _run(self, work: Callable[[], Any], may_query: bool) -> Any:
        return await sync_to_async(work)() if may_query and self._is_async else work()

    async def prepare(self) -> None:
        messages = self._attributes.get("_messages", ())
        self._has_messages = await self._run(lambda: len(messages) > 0, messages != ())

    @contextmanager
    def watching(self, watch: Watch) -> Iterator[None]:
        request, attributes = self._plain_request, self._attributes
        cls, environ = type(request), self.watched_environ(watch, **{_SENDS_CSRF_COOKIE: False})
        shown = {
            "META": environ,
            "environ": environ,
            "headers": _Headers(environ),
            "COOKIES": watch.cookies(self._cookies),
            "GET": QueryDict(watch.query, encoding=request.encoding),
            "method": "GET",
        }
        if "scope" in attributes:
            shown["scope"] = watched_scope(attributes["scope"], watch)
        if "user" in attributes and (self.identity is None or watch.rules.public):
            shown["user"] = self._noted_when_used(watch, "user")

        def is_derived(name: str) -> bool:
            return isinstance(getattr(cls, name, None), cached_property)

        def ask(name: str) -> bool:
            return watch.note(_USER if name == "auser" else f"request.{name}")

        try:
            with (
                disguised(request, shown, _PLAIN, is_derived, ask),
                watched_session(attributes.get(SESSION), watch),
            ):
                yield
        finally:
            if environ.get(_SENDS_CSRF_COOKIE):
                watch.sign = "csrf-token"
            if _MESSAGES in watch.read and (self._has_messages or attributes["_messages"].added_new):
                watch.sign = "messages"
            environ.write_back()

    def _noted_when_used(self, watch: Watch, name: str) -> Any:
        """Every template is handed the user, but few look at it."""
        value = self._attributes[name]
        return SimpleLazyObject(lambda: watch.note(f"request.{name}") and value)

    async def call(self, view: Callable[[], Any]) -> Any:
        result = view()
        return await result if self._is_async and inspect.isawaitable(result) else result

    async def render(self, view: Callable[[], Any]) -> Any:
        response = self._finalized(await self.call(view))
        return await self._run(response.render, True) if hasattr(response, "render") else response

    def _finalized(self, response: Any) -> Any:
        if response is None:
            raise ValueError(f"the view for {self.path} returned None, not an HttpResponse")
        return response

    def take_apart(self, response: Any) -> Reply:
        headers = [*response.items(), *[("Set-Cookie", "")] * bool(response.cookies)]
        # Decorators such as `xframe_options_exempt` speak to middleware through attributes.
        extras = [
            (name, value)
            for name, value in vars(response).items()
            if value is True or name.startswith("_csp") or (name == "_reason_phrase" and value)
        ]
        return Reply(
            int(response.status_code),
            headers,
            None if response.streaming else response.content,
            tuple(extras),
        )

    def build(self, status: int, headers: Headers, body: bytes, extras: Any, own: Any) -> Any:
        response = self._blank(body, status, own)
        # They were checked when the view set them.
        response.headers._store = {header[0].lower(): header for header in headers}
        vars(response).update(extras)
        if own is not None:
            response._resource_closers = own._resource_closers
        return response

    def _blank(self, body: bytes, status: int, own: Any) -> Any:
        return HttpResponse(body, "text/plain", status)

    def mark(self, result: Any, headers: Headers) -> Any:
        for name, value in headers if hasattr(result, "headers") else ():
            result.headers.setdefault(name, value)
        return result

    def status_of(self, error: Exception) -> int | None:
        return next((status for kind, status in _STATUSES if isinstance(error, kind)), None)


class RestVisit(DjangoVisit):
    def __init__(self, request: Any, is_async: bool) -> None:
        super().__init__(request._request, is_async)
        self.request, self.plumbing = request, (type(request),)
        media_type = re.sub(r";\s*q=[\d.]*", "", request.accepted_media_type)
        negotiated = media_type, request.accepted_renderer.format, request.version
        self.place = self.place, portrait(negotiated)
        if request.auth is not None:
            self.identity = self.identity, portrait(request.auth)

    @contextmanager
    def watching(self, watch: Watch) -> Iterator[None]:
        with ExitStack() as stack:
            for name in ("user", "auth") if watch.rules.public else ():
                if (value := getattr(self.request, name)) is not None:
                    stack.callback(setattr, self.request, f"_{name}", value)
                    setattr(self.request, f"_{name}", self._noted_when_used(watch, name))
            yield stack.enter_context(super().watching(watch))

    def _finalized(self, response: Any) -> Any:
        view = self.request.parser_context["view"]
        return view.finalize_response(self.request, response, *view.args, **view.kwargs)

    def _blank(self, body: bytes, status: int, own: Any) -> Any:
        """DRF's own class, as the view's `finalize_response` will get it."""
        from rest_framework.response import Response

        response = Response(getattr(own, "data", None), status)
        response.content = body
        return response

    def status_of(self, error: Exception) -> int | None:
        from rest_framework.exceptions import APIException

        return error.status_code if isinstance(error, APIException) else super().status_of(error)


def _is_unloaded(value: Any) -> bool:
    return issubclass(type(value), LazyObject) and value._wrapped is empty
