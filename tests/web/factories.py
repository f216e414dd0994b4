"""App factories. Each app's page shows its name, which reaches the view in one of several ways."""

import asyncio
import os
import sys
import time
from contextlib import asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Annotated

import flask
import httpx
from fastapi import APIRouter, Depends, FastAPI, Request
from sqlalchemy import create_engine
from sqlalchemy.orm import Session

from cachelayer import Cache
from cachelayer.web import fastapi as in_fastapi
from cachelayer.web import flask as in_flask

region, namesake = ContextVar("region"), ContextVar("region")


@dataclass
class Settings:
    name: str


def flask_factories(cache):
    blueprint, cached = flask.Blueprint("pages", __name__), in_flask.cached_view(cache, 60)
    blueprint.get("/")(cached(lambda: flask.render_template_string("{{ config.NAME }}{{ name }}")))

    def with_blueprint():
        (app := flask.Flask(__name__)).register_blueprint(blueprint)
        return app

    def config(name):
        (app := with_blueprint()).config["NAME"] = name
        return app

    def context_processor(name):
        (app := with_blueprint()).context_processor(lambda: {"name": name})
        return app

    def closure(name):
        app, settings = flask.Flask(__name__), Settings(name)
        app.get("/")(cached(lambda: settings.name))
        return app

    def assigned_later(name):
        (app := flask.Flask(__name__)).get("/")(cached(lambda: settings.name))
        settings = Settings(name)
        return app

    return {f"flask {each.__name__}": each for each in (config, context_processor, closure, assigned_later)}


def fastapi_factories(cache):
    router, with_database, cached = APIRouter(), APIRouter(), in_fastapi.cached_view(cache, 60)

    def get_session(request: Request):
        with Session(request.app.state.engine) as session:
            yield session

    @router.get("/")
    @cached
    async def page(request: Request):
        return request.app.state.settings.name

    @with_database.get("/")
    @in_fastapi.cached_view(cache, 60, ignore=["session"])
    async def rows(session: Annotated[Session, Depends(get_session)]):
        return session.bind.url.database

    def state(name):
        (app := FastAPI()).include_router(router)
        app.state.settings, app.state.started = Settings(name), time.time()
        return app

    def ignored_session(name):
        (app := FastAPI()).include_router(with_database)
        app.state.engine = create_engine(f"sqlite:///{name}")
        return app

    def overridden_dependency(name):
        (app := FastAPI()).include_router(with_database)
        app.dependency_overrides[get_session] = lambda: Session(create_engine(f"sqlite:///{name}"))
        return app

    def captured_client(name):
        app, client = FastAPI(), httpx.Client(base_url=f"http://{name}", verify=False)
        app.get("/")(cached(lambda: client.base_url.host))
        return app

    def lifespan(name):
        loaded = {}

        @asynccontextmanager
        async def load(app):
            loaded["name"] = name
            yield

        (app := FastAPI(lifespan=load)).get("/")(cached(lambda: loaded["name"]))
        return app

    made = state, ignored_session, overridden_dependency, captured_client, lifespan
    return {f"fastapi {each.__name__}": each for each in made}


@asynccontextmanager
async def client_of(app):
    """Within the app's lifespan, whose state each request gets a copy of."""
    async with app.router.lifespan_context(app) as state:
        transport = httpx.ASGITransport(lambda scope, *rest: app(scope | {"state": dict(state or {})}, *rest))
        async with httpx.AsyncClient(transport=transport, base_url="http://example.org") as client:
            yield client


async def get_once(app):
    async with client_of(app) as client:
        return await client.get("/")


def visit(app):
    response = app.test_client().get("/") if isinstance(app, flask.Flask) else asyncio.run(get_once(app))
    return response.text.strip('"'), response.headers["Cache-Status"].rpartition(" ")[2]


if __name__ == "__main__":
    url, namespace, *names = sys.argv[1:]
    for variable in sorted([region, namesake], key=id, reverse=os.getpid() % 2):
        variable.set({"code": variable is region})
    with Cache(url, namespace=namespace, timeout=5) as cache:
        for way, create_app in (flask_factories(cache) | fastapi_factories(cache)).items():
            for name in names:
                print(way, name, *visit(create_app(name)), sep=",")
