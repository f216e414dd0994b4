"""The apps that are measured. A server calls the factories whose names begin with `served`."""

import os
import time

import fastapi
import flask

from benchmarks.site.pages import PAGE
from cachelayer import Cache
from cachelayer.web import asgi, wsgi

RENDER_SECONDS, MAX_CONCURRENT = 0.2, 4
_LENGTH = str(len(PAGE))
_ASGI_HEADERS = [(b"content-type", b"text/html; charset=utf-8"), (b"content-length", _LENGTH.encode())]
_WSGI_HEADERS = [("Content-Type", "text/html; charset=utf-8"), ("Content-Length", _LENGTH)]


def fastapi_app(render=None, decorate=lambda view: view, body=PAGE):
    async def ready(name: str):
        return fastapi.responses.HTMLResponse(body)

    def rendered(name: str):
        return fastapi.responses.HTMLResponse(render())

    (app := fastapi.FastAPI()).get("/{name}")(decorate(rendered if render else ready))
    return app


def flask_app(render=lambda: PAGE):
    (app := flask.Flask(__name__)).get("/<name>")(lambda name: flask.Response(render()))
    return app


def in_front(middleware, app, **options):
    return middleware(app, Cache(os.environ["SITE_CACHE"]), "10m", paths=["/*"], **options)


def served_bare_asgi():
    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": _ASGI_HEADERS})
        await send({"type": "http.response.body", "body": PAGE})

    return app


def served_bare_wsgi():
    def app(environ, start_response):
        start_response("200 OK", _WSGI_HEADERS)
        return [PAGE]

    return app


def served_asgi():
    return in_front(asgi.CacheMiddleware, fastapi_app())


def served_wsgi():
    return in_front(wsgi.CacheMiddleware, flask_app())


def _slow_render():
    time.sleep(RENDER_SECONDS)  # As a view that waits for its database.
    return PAGE


def served_slow_asgi():
    return in_front(asgi.CacheMiddleware, fastapi_app(_slow_render), max_concurrent=MAX_CONCURRENT)


def served_slow_wsgi():
    return in_front(wsgi.CacheMiddleware, flask_app(_slow_render), max_concurrent=MAX_CONCURRENT)
