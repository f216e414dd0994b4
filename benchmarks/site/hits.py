"""A hit beside the framework's own fastest answer, called in this process as a server would call it."""

import io
from uuid import uuid4

from starlette.middleware.gzip import GZipMiddleware

from benchmarks.site.apps import fastapi_app, flask_app
from benchmarks.site.pages import BROWSER, HIT, PAGE, html
from benchmarks.timing import compare, heading, runner
from cachelayer import Cache
from cachelayer.web import asgi, wsgi
from cachelayer.web.fastapi import cached_view

urlpatterns = []


class AsgiCaller:
    def __init__(self, app):
        self._app, self._start = app, None
        self._headers = [(name.lower().encode(), value.encode()) for name, value in BROWSER.items()]
        self._scope = {"type": "http", "method": "GET", "scheme": "http", "client": ("192.0.2.1", 1)}
        self._scope |= {"root_path": "", "path": "/news", "raw_path": b"/news", "query_string": b""}

    def get(self):
        return self._app({**self._scope, "headers": self._headers}, self._receive, self._send)

    def answer(self):
        runner.run(self.get())
        return self._start["status"], {
            name.decode(): value.decode() for name, value in self._start["headers"]
        }

    async def _receive(self):
        return {"type": "http.request"}

    async def _send(self, message):
        if "status" in message:
            self._start = message


class WsgiCaller:
    def __init__(self, app):
        self._app, self._start = app, None
        environ = {f"HTTP_{name.upper().replace('-', '_')}": value for name, value in BROWSER.items()}
        environ |= {"REQUEST_METHOD": "GET", "SCRIPT_NAME": "", "PATH_INFO": "/news", "QUERY_STRING": ""}
        environ |= {"SERVER_NAME": "example.org", "SERVER_PORT": "80", "REMOTE_ADDR": "192.0.2.1"}
        self._environ = environ | {"wsgi.url_scheme": "http", "wsgi.input": io.BytesIO()}

    def get(self):
        response = self._app(self._environ.copy(), self._started)
        b"".join(response)
        if hasattr(response, "close"):
            response.close()

    def answer(self):
        self.get()
        return int(self._start[0][:3]), {name.lower(): value for name, value in self._start[1]}

    def _started(self, status, headers, error=None):
        self._start = status, headers


def django_app():
    """With no middleware, as the other two frameworks have none."""
    import django
    from django.conf import settings

    if not settings.configured:
        settings.configure()
    settings.SECRET_KEY, settings.ALLOWED_HOSTS, settings.ROOT_URLCONF = uuid4().hex, ["*"], __name__
    django.setup()
    from django.core.handlers.wsgi import WSGIHandler
    from django.http import HttpResponse
    from django.urls import clear_url_caches, path

    urlpatterns.append(path("<name>", lambda request, name: HttpResponse(PAGE)))
    clear_url_caches()
    return WSGIHandler()


def warmed(caller):
    status, headers = [caller.answer() for _ in range(3)][-1]
    assert (status, headers.get("cache-status")) == (200, HIT), (status, headers)
    return caller


def run_pair(path, peer_name, ours, peer, target):
    assert peer.answer()[0] == 200
    wait = "await " * isinstance(ours, AsgiCaller)
    compare(path, peer_name, f"{wait}ours()", f"{wait}peer()", {"ours": ours.get, "peer": peer.get}, target)


def main(server):
    heading("A site's hit")
    for framework, app, caller, face, target in (
        ("FastAPI", fastapi_app(), AsgiCaller, asgi, 8),
        ("Flask", flask_app(), WsgiCaller, wsgi, 5),
        ("Django", django_app(), WsgiCaller, wsgi, 5),
    ):
        with Cache(server.url, namespace=uuid4().hex) as cache:
            ours = warmed(caller(face.CacheMiddleware(app, cache, "10m", paths=["/*"])))
            run_pair(f"`CacheMiddleware`, {framework}", "ready bytes", ours, caller(app), target)

    with Cache(server.url, namespace=uuid4().hex) as cache:
        zipped, plain = (
            fastapi_app(decorate=cached_view(cache, "10m", name=name), body=html(90_000))
            for name in ("zipped", "plain")
        )
        zipped.add_middleware(GZipMiddleware)
        ours, peer = warmed(AsgiCaller(zipped)), warmed(AsgiCaller(plain))
        assert ours.answer()[1]["content-encoding"] == "gzip"
        run_pair("`cached_view`, 90 kB, `GZipMiddleware`", "a hit without it", ours, peer, 0.5)
