import pytest
from django.contrib import messages
from django.db import transaction
from django.http import HttpResponse
from django.middleware.csrf import get_token
from django.template import engines
from django.template.response import TemplateResponse
from django.test import Client, override_settings
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.clickjacking import xframe_options_exempt

from cachelayer import BackendUnavailable, ConfigError, UncacheableArgument
from cachelayer.web.django import cached_view, on_commit
from tests.support.servers import free_port
from tests.web.sites import Django
from tests.web.test_privacy import cookies_of


@pytest.fixture(params=["wsgi", "asgi"])
def django(request):
    return Django(is_async=request.param == "asgi")


@pytest.fixture
def get(django, browse):
    return browse(django.app, django.is_asgi)


@pytest.fixture
def users():
    from django.contrib.auth.models import User

    yield [User.objects.create_user(name, password="pw") for name in ("ann", "bo")]
    User.objects.all().delete()


def session_of(user):
    (client := Client()).force_login(user)
    return {"Cookie": f"sessionid={client.cookies['sessionid'].value}"}


def template(request, text):
    return TemplateResponse(request, engines["django"].from_string(text))


@pytest.mark.parametrize("public", [False, True])
def test_templates_that_show_the_user_are_per_user_until_logout(django, get, cache, users, public):
    from django.contrib.sessions.models import Session

    @cached_view(cache, 60, public=public)
    async def awaited(request):
        return HttpResponse(str(await request.auser()))

    django.route("a", awaited)
    django.route("b", cached_view(cache, 60, public=public)(lambda request: template(request, "{{ user }}")))
    with override_settings(SESSION_ENGINE="django.contrib.sessions.backends.db"):
        get._app.load_middleware(is_async=django.is_asgi)
        visitors = [*map(session_of, users), {}]
        for path in ("/a", "/b"):
            assert [get(path, headers).text for headers in visitors * 2] == ["ann", "bo", "AnonymousUser"] * 2
        assert cache.stats().loads == 6
        Session.objects.all().delete()
        assert {get(path, visitors[0]).text for path in ("/a", "/b")} == {"AnonymousUser"}


def test_a_public_template_that_ignores_the_user_is_shared_per_language(django, get, cache, users):
    view = cached_view(cache, 60, public=True)(lambda request: template(request, "{{ True|yesno }}"))
    django.route("", view)
    pages = [get("/", headers).text for headers in [*map(session_of, users), {"Accept-Language": "de"}]]
    assert (pages, view.stats().loads) == (["yes", "yes", "Ja"], 2)


def test_a_csrf_token_and_messages_are_never_shared(django, get, cache):
    decorate = cached_view(cache, 60, public=True)
    django.route("form", decorate(lambda request: HttpResponse(get_token(request))))
    django.route(
        "news", decorate(lambda request: template(request, "{% for m in messages %}{{ m }}{% endfor %}"))
    )
    django.route("save", lambda request: messages.info(request, "saved") or HttpResponse())
    forms = [get("/form") for _ in range(2)]
    assert forms[0].text != forms[1].text and all("csrftoken" in form.headers["set-cookie"] for form in forms)
    assert get("/news").text == ""
    shown = get("/news", cookies_of(get("/save")))
    assert (shown.text, shown.headers["set-cookie"].split(";")[0].strip()) == ("saved", 'messages=""')
    assert (get("/news").text, get("/news").headers["cache-status"]) == ("", "cachelayer; hit")


def test_what_a_view_tells_middleware_is_replayed(django, get, cache):
    django.route(
        "", cached_view(cache, 60)(xframe_options_exempt(lambda request: HttpResponse(reason="Fine")))
    )
    assert ["x-frame-options" in get("/").headers for _ in range(2)] == [False, False]


def test_each_way_to_decorate_a_class(django, get, cache):
    decorate, checks = cached_view(cache, 60, tags=["n:{number}"]), []

    class Base(View):
        def dispatch(self, request, *args, **kwargs):
            checks.append(1)
            return super().dispatch(request, *args, **kwargs)

        def get(self, request, number):
            return HttpResponse(f"{type(self).__name__} {number}")

    class Awaited(Base):
        @decorate
        async def get(self, request, number):
            return Base.get(self, request, number)

    def subclass(name):
        return type(name, (Base,), {})

    views = {
        "Awaited": Awaited.as_view(),
        "Whole": decorate(subclass("Whole")).as_view(),
        "Get": method_decorator(decorate, name="get")(subclass("Get")).as_view(),
        "Dispatch": method_decorator([decorate, xframe_options_exempt], name="dispatch")(
            subclass("Dispatch")
        ).as_view(),
        "Url": decorate(subclass("Url").as_view()),
    }
    for name, view in views.items():
        django.route(f"{name}/<int:number>", view)
        assert [get(f"/{name}/{number}").text for number in (1, 2, 1)] == [f"{name} {n}" for n in (1, 2, 1)]
    assert (cache.stats().loads, len(checks)) == (10, 15)
    cache.invalidate_tags("n:1")
    assert {get(f"/{name}/1").headers["cache-status"] for name in views} == {"cachelayer; fwd=miss"}


@pytest.mark.parametrize("public", [False, True])
def test_rest_framework_authenticates_and_negotiates_before_the_cache(django, get, cache, users, public):
    from rest_framework import authentication, permissions, renderers, viewsets
    from rest_framework.response import Response

    valid = {"1": users[0], "2": users[1]}

    class ByAgent(authentication.BaseAuthentication):
        def authenticate(self, request):
            return (user, None) if (user := valid.get(request.headers["User-Agent"])) else None

    @method_decorator(cached_view(cache, 60, public=public), name="dispatch")
    class Me(viewsets.ViewSet):
        authentication_classes, permission_classes = (ByAgent,), (permissions.IsAuthenticated,)
        renderer_classes = renderers.JSONRenderer, renderers.StaticHTMLRenderer

        def list(self, request):
            return Response(request.user.username)

    django.route("", Me.as_view({"get": "list"}))
    asked = [{"User-Agent": "1"}, {"User-Agent": "2"}, {"User-Agent": "1", "Accept": "text/html"}]
    assert ([get("/", headers).text for headers in asked * 2], cache.stats().loads) == (
        ['"ann"', '"bo"', "ann"] * 2,
        3,
    )
    valid.clear()
    assert get("/", asked[0]).status_code == 403
    with pytest.raises(ConfigError, match="authentication runs before"):
        cached_view(cache, 60)(Me.as_view({"get": "list"}))


def test_models_key_by_model_and_primary_key(cache, users):
    from django.contrib.auth.models import AnonymousUser, Group, User
    from django.utils.functional import SimpleLazyObject

    name = cache.cached(60)(lambda thing: str(thing))
    same = [users[0], User.objects.get(pk=users[0].pk), SimpleLazyObject(lambda: users[0])]
    others = [users[1], Group(pk=users[0].pk, name="staff"), AnonymousUser()]
    assert ([*map(name, same + others)], name.stats().loads) == (
        ["ann"] * 3 + ["bo", "staff", "AnonymousUser"],
        4,
    )
    with pytest.raises(UncacheableArgument, match="never saved"):
        name(User())


def test_invalidation_waits_for_the_commit(cache):
    cache.set_many({"kept": 1, "changed": 1, "outside": 1}, 60)
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        transaction.on_commit(lambda: 1 / 0)
        with on_commit(cache):
            cache.delete("changed")
        with pytest.raises(OSError), transaction.atomic(), on_commit(cache):
            cache.delete("kept")
            raise OSError
        assert cache.get("changed") == 1
    with on_commit(cache):
        cache.delete("outside")
    assert cache.get_many(["kept", "changed", "outside"]) == {"kept": 1}


@pytest.mark.parametrize("public", [False, True])
def test_what_setup_and_dispatch_prepare_is_part_of_the_page(django, get, cache, public):
    @cached_view(cache, 60, public=public, query=["page"])
    class Page(View):
        def dispatch(self, request):
            self.agent = request.headers["User-Agent"]
            request.GET = request.GET.copy()
            request.GET["owner"] = request.META["REMOTE_ADDR"]
            return super().dispatch(request)

        def get(self, request):
            return HttpResponse(self.agent + request.GET["owner"])

    django.route("", Page.as_view())
    visitors = ["a1", "b1", "a2"] * 2
    assert [get("/?owner=9", {"User-Agent": agent}, address=n).text for agent, n in visitors] == visitors
    assert cache.stats().loads == 3


def test_a_lazy_user_on_self_is_told_apart(django, get, cache, users):
    @cached_view(cache, 60, public=True)
    class Page(View):
        def setup(self, request):
            super().setup(request)
            self.user = request.user
            str(self.user)

        def get(self, request):
            return HttpResponse(str(self.user))

    django.route("", Page.as_view())
    assert [get("/", cookies).text for cookies in map(session_of, users)] == ["ann", "bo"]


def test_a_public_page_that_shows_the_session_key_is_per_session(django, get, cache, users):
    django.route(
        "", cached_view(cache, 60, public=True)(lambda request: HttpResponse(request.session.session_key))
    )
    for cookies in map(session_of, users):
        assert "sessionid=" + get("/", cookies).text == cookies["Cookie"]


def test_rest_frameworks_request_is_watched_and_its_data_can_be_changed_further_out(django, get, cache):
    from rest_framework.authentication import BaseAuthentication
    from rest_framework.response import Response
    from rest_framework.views import APIView

    class ByKey(BaseAuthentication):
        def authenticate(self, request):
            request.org = request.headers.get("X-Org")
            return (None, token) if (token := request.headers.get("X-Token")) else None

    @cached_view(cache, 60, public=True)
    class Page(APIView):
        authentication_classes = (ByKey,)

        def get(self, request):
            return Response([request.org, request.auth])

        def finalize_response(self, request, response):
            response.data = {"result": response.data}
            return super().finalize_response(request, response)

    django.route("", Page.as_view())
    pages = [get("/", headers).json() for headers in [{}, {"X-Org": "a"}, {"X-Token": "t"}] * 2]
    assert pages == [{"result": each} for each in ([None, None], ["a", None], [None, "t"])] * 2
    assert cache.stats().loads == 3


async def test_on_commit_outside_a_transaction_works_in_async_code(cache):
    cache.set("key", 1, 60)
    with on_commit(cache):
        await cache.aio.delete("key")
    assert cache.get("key") is None


def test_one_unconfirmed_invalidation_does_not_lose_the_others(open_cache):
    cache = open_cache(f"redis://127.0.0.1:{free_port()}")
    with pytest.raises(BackendUnavailable), transaction.atomic():
        for key in "ab":
            with on_commit(cache, wait=True):
                cache.delete(key)
    assert set(cache._engine.shared.health.undelivered) == {b"k:a", b"k:b"}
