"""Pages with forms are shared, and each visitor gets a token of their own."""

import base64
import re

import pytest
from django.conf import settings
from django.core.cache import cache as django_cache
from django.http import HttpResponse, JsonResponse, StreamingHttpResponse
from django.middleware.csrf import get_token, rotate_token
from django.template import Context, Engine, RequestContext
from django.template.backends.jinja2 import Jinja2
from django.test import override_settings
from django.views.decorators.csrf import csrf_protect, ensure_csrf_cookie
from django.views.decorators.gzip import gzip_page

from cachelayer.web.django import cached_view
from cachelayer_conformance.races import eventually, joiners, results, start
from tests.web.sites import Django
from tests.web.test_django import template
from tests.web.test_privacy import cookies_of

HIT, UNSHARED = "cachelayer; hit", "cachelayer; fwd=bypass; detail=csrf-token"


class Forms:
    def __init__(self, cache, browse, is_async=False):
        self.django, self.cache = Django(is_async), cache
        self.get = browse(self.django.app, is_async)
        self.django.route("post", csrf_protect(lambda request: HttpResponse()))

    def add(self, path, view, **options):
        self.django.route(path, view := cached_view(self.cache, 60, **options)(view))
        return view

    def accepts(self, token, cookies):
        return self.get("/post", cookies, "POST", data={"csrfmiddlewaretoken": token}).status_code == 200

    def visit_thrice(self, path, read=lambda page: page.text):
        """Two visitors, of whom the first comes back. Return each `Cache-Status`."""
        first, second = self.get(path), self.get(path)
        ann, bo = cookies_of(first), cookies_of(second)
        again = self.get(path, ann)
        for page, own, other in ((first, ann, bo), (second, bo, ann), (again, ann, bo)):
            tokens = re.findall(r"[A-Za-z0-9]{64}(?![A-Za-z0-9])", read(page))
            assert tokens and all(
                self.accepts(each, own) and not self.accepts(each, other) for each in tokens
            )
            assert "private" in page.headers["cache-control"] and "etag" not in page.headers
        return [page.headers["cache-status"] for page in (first, second, again)]


@pytest.fixture
def forms(cache, browse):
    return Forms(cache, browse)


def form(request):
    return template(request, "{% csrf_token %} %22{{ csrf_token }}")


def jinja_form(request):
    engine = Jinja2({"NAME": "jinja", "DIRS": [], "APP_DIRS": False, "OPTIONS": {}})
    return HttpResponse(engine.from_string("{{ csrf_input }} {{ csrf_token }}").render({}, request))


def two_tokens(request):
    return JsonResponse([get_token(request), get_token(request)], safe=False)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("public", [False, True])
def test_a_form_is_shared(cache, browse, is_async, public):
    forms = Forms(cache, browse, is_async)

    async def awaited(request):
        return form(request)

    for number, view in enumerate([form, jinja_form, two_tokens, awaited, csrf_protect(form)]):
        forms.add(str(number), view, public=public, compress=True)
        assert forms.visit_thrice(f"/{number}")[1:] == [HIT, HIT]


def test_the_decorators_work_without_the_middleware(cache, browse):
    with override_settings(MIDDLEWARE=[]):
        forms = Forms(cache, browse)
        forms.add("form", csrf_protect(two_tokens))
        forms.add("app", ensure_csrf_cookie(lambda request: HttpResponse()))
        assert forms.visit_thrice("/form")[1:] == [HIT, HIT]
        first, second = forms.get("/app"), forms.get("/app")
        assert (second.headers["cache-status"], second.headers["vary"]) == (HIT, "Cookie")
        assert cookies_of(first) != cookies_of(second) == cookies_of(forms.get("/app", cookies_of(second)))


def test_tokens_in_sessions(cache, browse):
    with override_settings(CSRF_USE_SESSIONS=True):
        forms = Forms(cache, browse)
        for number, view in enumerate([form, csrf_protect(form)]):
            forms.add(str(number), view)
            assert [status == HIT for status in forms.visit_thrice(f"/{number}")] == [False, True, False]


def test_a_waiter_gets_a_token_of_its_own(forms, cache, origin):
    forms.add("", lambda request: (origin.read(), HttpResponse(get_token(request)))[1])
    gate = origin.pause()
    visits = [start(forms.get, "/")]
    gate.wait()
    visits.append(start(forms.get, "/"))
    eventually(lambda: joiners(cache))
    gate.open()
    first, second = results(visits)
    assert forms.accepts(second.text, cookies_of(second)) and not forms.accepts(
        first.text, cookies_of(second)
    )


def test_text_that_looks_like_a_token_or_a_blank_stays(forms):
    forms.add("", lambda request: HttpResponse(f"{get_token(request)} {request.GET.get('text')}"))
    for text in ("0" * 64, forms.get("/").text[:64]):
        assert {forms.get(f"/?text={text}").text[65:] for _ in range(2)} == {text}


def in_a_header(request):
    return HttpResponse(headers={"X-Token": get_token(request)})


def in_a_cookie(request):
    (response := HttpResponse()).set_cookie("XSRF-TOKEN", get_token(request))
    return response


def late_stream(request):
    get_token(request)
    return StreamingHttpResponse(get_token(request) for _ in range(1))


def rotating(request):
    if settings.CSRF_COOKIE_NAME not in request.COOKIES:
        rotate_token(request)
    return form(request)


UNSHARED_FORMS = {
    "header": (in_a_header, lambda page: page.headers["x-token"]),
    "cookie": (in_a_cookie, lambda page: page.headers["set-cookie"].partition("XSRF")[2]),
    "stream": (lambda request: StreamingHttpResponse([get_token(request)]), lambda page: page.text),
    "late stream": (late_stream, lambda page: page.text),
    "gzip": (gzip_page(lambda request: HttpResponse(get_token(request) + " " * 900)), lambda page: page.text),
    "error": (lambda request: HttpResponse(get_token(request), status=500), lambda page: page.text),
    "rotated": (rotating, lambda page: page.text),
    "encoded": (
        lambda request: HttpResponse(base64.b64encode(get_token(request).encode())),
        lambda page: base64.b64decode(page.text).decode(),
    ),
    "secret": (
        lambda request: HttpResponse(get_token(request) + " " + request.META["CSRF_COOKIE"]),
        lambda page: page.text,
    ),
}


@pytest.mark.parametrize("how", UNSHARED_FORMS)
def test_a_form_that_cannot_be_shared_has_real_tokens(forms, how):
    (view, read), get = UNSHARED_FORMS[how], forms.get
    forms.get = lambda path, headers=(), *args, **more: get(
        path, {**dict(headers), "Accept-Encoding": "gzip"}, *args, **more
    )
    forms.add(path := how.replace(" ", "-"), view)
    assert all("bypass" in status for status in forms.visit_thrice(f"/{path}", read))


@pytest.mark.parametrize("how", ["stream", "encoded"])
def test_a_lost_placeholder_does_not_run_the_view_twice_for_a_new_visitor(forms, how):
    (view, read), runs = UNSHARED_FORMS[how], []
    forms.add(f"new-{how}", csrf_protect(lambda request: runs.append(1) or view(request)))
    page = forms.get(f"/new-{how}")
    assert (len(runs), page.headers["cache-status"]) == (1, UNSHARED)
    assert forms.accepts(read(page), cookies_of(page))


@pytest.mark.parametrize("how", ["stream", "encoded"])
def test_a_lost_placeholder_leaves_a_visitor_their_secret(forms, how):
    (view, read), cookies = UNSHARED_FORMS[how], {"Cookie": f"csrftoken={'a' * 32}"}
    forms.add(f"known-{how}", view)
    assert forms.accepts(read(forms.get(f"/known-{how}", cookies)), cookies)


def test_a_page_that_shows_the_cookie_is_not_stored(forms):
    forms.add("", lambda request: HttpResponse(request.COOKIES.get("csrftoken")), public=True)
    pages = [forms.get("/", {"Cookie": f"csrftoken={each * 32}"}) for each in "ab"]
    assert [(page.text[0], page.headers["cache-status"]) for page in pages] == [
        ("a", UNSHARED),
        ("b", UNSHARED),
    ]


def test_no_inner_entry_keeps_a_placeholder(forms, cache):
    def asks_inside(request):
        return HttpResponse(cache.get_or_load("inside", lambda: get_token(request), 60))

    def asks_before(request):
        token = get_token(request)
        return HttpResponse(cache.get_or_load("before", lambda: [token], 60)[0])

    for number, view in enumerate([asks_inside, asks_before]):
        forms.add(str(number), view)
        assert HIT not in forms.visit_thrice(f"/{number}")
    assert cache.get_many(["inside", "before"]) == {}


@pytest.mark.parametrize("tag", ["cached", "cache"])
def test_no_fragment_keeps_a_placeholder(forms, namespace, tag):
    libraries = {"ours": "cachelayer.web.django.templatetags.cachelayer", "own": "django.templatetags.cache"}
    text = f"{{% load ours own %}}{{% {tag} 60 form %}}{{{{ t }}}}{{% end{tag} %}}"
    page = Engine(libraries=libraries).from_string(text)
    backend = {"BACKEND": "cachelayer.web.django.DjangoCache", "LOCATION": f"memory://?namespace={namespace}"}
    with override_settings(CACHES={"default": backend}):
        forms.add("", lambda request: HttpResponse(page.render(Context({"t": get_token(request)}))))
        forms.visit_thrice("/")
        forms.cache.clear()
        forms.visit_thrice("/")
        django_cache.cache.close()


def test_a_cached_view_inside_another(forms, cache):
    inner = cached_view(cache, 60)(csrf_protect(form))
    forms.add("", lambda request: inner(request))
    forms.visit_thrice("/")


def test_a_page_around_a_fragment_with_a_form_is_shared(forms, namespace):
    engine = Engine(libraries={"ours": "cachelayer.web.django.templatetags.cachelayer"})
    page = engine.from_string("{% load ours %}{% cached 60 form %}{% csrf_token %}{% endcached %}")
    backend = {"BACKEND": "cachelayer.web.django.DjangoCache", "LOCATION": f"memory://?namespace={namespace}"}
    with override_settings(CACHES={"default": backend}):
        forms.add("", lambda request: HttpResponse(page.render(RequestContext(request))))
        assert forms.visit_thrice("/")[1:] == [HIT, HIT]
        django_cache.cache.close()


def test_an_error_takes_no_placeholder_to_the_visitor(forms, cache):
    class Answer(Exception):
        pass

    def view(request):
        raise Answer(HttpResponse(get_token(request)))

    def outer(request):
        try:
            return cached(request)
        except Answer as answer:
            return answer.args[0]

    cached = cached_view(cache, 60)(view)
    forms.django.route("error", outer)
    page = forms.get("/error")
    assert forms.accepts(page.text, cookies_of(page))
