"""The cache compresses only as the app would, and refuses with the app's own page."""

import functools

import pytest
from django.conf import settings
from django.test import override_settings

from cachelayer_conformance.races import start
from tests.web.conftest import Site
from tests.web.sites import FRAMEWORKS, Answer, Django, Flask

BODY = "A long page. " * 100
GZIP = {"Accept-Encoding": "gzip"}


def reading_middleware(get_response):
    return lambda request: (response := get_response(request), response.content.decode())[0]


@pytest.fixture(params=["flask", "fastapi", "starlette", "django"])
def compressing(request, cache, browse, cleanup):
    """Makes a site that compresses, with or without middleware that reads the body before that."""

    def make(has_reader=False, compresses=True):
        if request.param == "django":
            middleware = ["django.middleware.gzip.GZipMiddleware"] * compresses + settings.MIDDLEWARE[:-1]
            reader = [f"{__name__}.reading_middleware"] * has_reader
            cleanup.enter_context(override_settings(MIDDLEWARE=middleware + reader))
        site = Site(framework := FRAMEWORKS[request.param](), cache, browse)
        if request.param == "flask":
            from flask_compress import Compress

            if compresses:
                Compress(framework.app)
            if has_reader:
                framework.app.after_request(lambda response: (response.get_data(as_text=True), response)[1])
        elif request.param != "django":
            from starlette.middleware import Middleware
            from starlette.middleware.gzip import GZipMiddleware

            framework.app.user_middleware[1:1] = [Middleware(GZipMiddleware)] * compresses
            if has_reader:
                framework.before(lambda request: None)
        return site

    return make


def is_stored_gzip(site, path="/page/1"):
    page = [site.get(path, GZIP) for _ in range(2)][1]
    assert (page.text, page.headers["cache-status"]) == (BODY, "cachelayer; hit")
    return page.headers["etag"].endswith('-gzip"')


def test_a_page_is_compressed_once_if_the_app_compresses(compressing):
    (site := compressing()).page(lambda seen: BODY)
    assert is_stored_gzip(site)
    plain = site.get()
    assert (plain.content.decode(), "content-encoding" in plain.headers) == (BODY, False)


@pytest.mark.parametrize("how", [{"has_reader": True}, {"compresses": False}])
def test_otherwise_the_body_is_left_to_the_app(compressing, how):
    (site := compressing(**how)).page(lambda seen: BODY)
    assert not is_stored_gzip(site)


def test_an_outer_decorator_gets_the_plain_body(compressing, cache):
    def outer(view):
        async def awaited(*args, **kwargs):
            return await view(*args, **kwargs)

        def blocking(*args, **kwargs):
            return view(*args, **kwargs)

        return functools.wraps(view)(awaited if site.framework.is_asgi else blocking)

    site = compressing()
    site.framework.add(
        "page", lambda seen: BODY, lambda view: outer(site.framework.cached_view(cache, 60)(view))
    )
    assert not is_stored_gzip(site)


def test_a_type_that_the_app_leaves_is_left(compressing):
    site = compressing()
    site.page(lambda seen: Answer(BODY, headers={"Content-Type": "image/png"}))
    assert is_stored_gzip(site) == isinstance(site.framework, Django)


def test_a_503_is_the_apps_own_page(site, origin, cleanup):
    framework = site.framework
    if isinstance(framework, Flask):
        framework.app.register_error_handler(503, lambda error: ("Our own busy page", 503))
    elif isinstance(framework, Django):
        loaders = [("django.template.loaders.locmem.Loader", {"503.html": "Our own busy page"})]
        cleanup.enter_context(
            override_settings(TEMPLATES=[settings.TEMPLATES[0] | {"OPTIONS": {"loaders": loaders}}])
        )
    else:
        from starlette.responses import HTMLResponse

        framework.app.add_exception_handler(
            503, lambda request, error: HTMLResponse("Our own busy page", 503)
        )
    site.page(lambda seen: origin.read(), max_concurrent=1, max_queued=0)
    gate = origin.pause()
    slow = start(site.get)
    gate.wait()
    page = site.get("/page/2")
    gate.open()
    assert (slow.result().status_code, page.status_code, page.headers["cache-control"]) == (
        200,
        503,
        "no-store",
    )
    assert page.headers["cache-status"] == "cachelayer; detail=overloaded" and int(
        page.headers["retry-after"]
    )
    is_json = page.headers["content-type"] == "application/json"  # From REST framework's handler.
    assert "busy" in page.json()["detail"] if is_json else page.text == "Our own busy page"
