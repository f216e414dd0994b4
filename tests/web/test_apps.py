"""Apps, releases and scopes that share a cache, and what is the same for a whole app."""

import asyncio
import queue
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager
from datetime import datetime, timedelta
from typing import Annotated

import flask
import jinja2
import pytest
from django.http import HttpResponse
from django.test import override_settings
from fastapi import Depends, FastAPI, Request

from cachelayer.release import fingerprint as release
from cachelayer.web import django as in_django
from cachelayer.web import flask as in_flask
from cachelayer.web.fastapi import cached_view
from tests.web.conftest import Site
from tests.web.factories import Settings, client_of, fastapi_factories, flask_factories, visit
from tests.web.sites import FRAMEWORKS, Django
from tests.web.test_django import session_of, users  # noqa: F401


def test_each_app_of_a_factory_has_its_own_pages_in_every_process(shared_redis, namespace):
    def run(*names):
        command = [sys.executable, "-m", "tests.web.factories", shared_redis.url, namespace, *names]
        rows = [line.split(",") for line in subprocess.check_output(command, text=True).splitlines()]
        assert len(rows) == 9 * len(names)
        assert [row for row in rows if row[1] != row[2]] == []
        return {(way, name): status for way, name, _, status in rows}

    assert set(run("a", "b").values()) == {"fwd=miss"}
    statuses = run("c", "b", "a")
    assert statuses == {(way, name): "fwd=miss" if name == "c" else "hit" for way, name in statuses}


def test_apps_with_equal_settings_share_their_pages(cache):
    create_app = flask_factories(cache)["flask closure"]
    apps = [create_app(name) for name in "aba"]
    assert list(map(visit, apps)) == [("a", "fwd=miss"), ("b", "fwd=miss"), ("a", "hit")]


def test_apps_that_nothing_tells_apart_are_kept_apart(cache, cleanup, caplog):
    def create_app(name):
        cleanup.callback((db := sqlite3.connect(":memory:")).close)
        db.execute("CREATE TABLE app AS SELECT ?", [name])
        view = in_flask.cached_view(cache, 60)(lambda: db.execute("SELECT * FROM app").fetchone()[0])
        (app := flask.Flask(__name__)).get("/")(view)
        return app

    apps = [create_app(name) for name in "ab"]
    assert [visit(app)[0] for app in apps * 2] == list("abab")
    assert [visit(app)[1] for app in apps] == ["hit", "hit"]
    assert "Give each app a name" in caplog.text


def test_equal_apps_with_data_of_their_own_are_kept_apart(cache):
    def create_app():
        app, items = FastAPI(), []
        app.get("/")(view := cached_view(cache, 60)(lambda: len(items)))
        return app, items, view

    (one, items, view), (other, _, _) = create_app(), create_app()
    assert [visit(one)[0], visit(other)[0]] == ["0", "0"]
    items.append("new")
    view.invalidate_all()
    assert [visit(one)[0], visit(other)[0]] == ["1", "0"]


def test_a_setting_that_is_replaced_serves_no_old_page(cache):
    one, other = flask_factories(cache)["flask config"]("a"), fastapi_factories(cache)["fastapi state"]("a")
    assert [visit(one), visit(other)] == [("a", "fwd=miss")] * 2
    one.config["NAME"], other.state.settings = "b", Settings("b")
    assert list(map(visit, [one, other] * 2)) == [("b", "fwd=miss")] * 2 + [("b", "hit")] * 2


def test_a_librarys_object_that_is_replaced_serves_no_old_page(cache):
    (app := FastAPI()).get("/")(cached_view(cache, 60)(lambda: app.state.queue.queue[0]))
    pages = []
    for name in "abc":
        app.state.queue = queue.Queue()
        app.state.queue.put(name)
        pages += [visit(app), visit(app)]
    assert pages == [(name, status) for name in "abc" for status in ("fwd=miss", "hit")]


def test_a_counter_in_the_state_costs_no_hits_unless_the_view_names_it(cache):
    app = FastAPI()
    app.state.requests, app.state.rate = 0, 1
    app.get("/")(cached_view(cache, 60)(lambda: app.state.rate))
    pages = []
    for app.state.requests, app.state.rate in [(1, 1), (2, 1), (3, 2)]:
        pages.append(visit(app))
    assert pages == [("1", "fwd=miss"), ("1", "hit"), ("2", "fwd=miss")]


class Frame:
    """Like a data frame, it is costly to pickle."""

    reads = 0

    def __init__(self, name):
        self.name = name

    def __reduce__(self):
        Frame.reads += 1
        return Frame, (self.name,), bytes(1_000_000)


async def test_a_large_object_is_read_once_and_a_choice_among_them_still_counts(cache):
    frames, Frame.reads = {name: Frame(name) for name in "ab"}, 0

    @asynccontextmanager
    async def lifespan(app):
        yield {"frames": frames}

    async def choose(request: Request):
        return request.state.frames[request.headers["Accept"]]

    @(app := FastAPI(lifespan=lifespan)).get("/")
    @cached_view(cache, 60)
    async def page(request: Request, frame: Annotated[Frame, Depends(choose)]):
        return frame.name + request.state.frames["a"].name

    async def pages():
        return [(await client.get("/", headers={"Accept": name})).json() for name in "ab"]

    async with client_of(app) as client:
        assert await pages() == ["aa", "ba"]
        Frame.reads = 0
        assert (await pages(), page.stats().loads, Frame.reads) == (["aa", "ba"], 2, 0)
        frames["a"] = Frame("c")
        assert await pages() == ["cc", "bc"]


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_a_scope_separates_pages(framework, open_cache, browse):
    tenant = ["north"]
    site = Site(FRAMEWORKS[framework](), open_cache("memory://", scope=lambda: tenant[0]), browse)
    view, pages = site.page(), []
    for tenant[0] in ["north", "south"] * 2:
        pages.append(site.get().text)
    site.get.result(view.invalidate_all())
    assert [*pages, site.get().text] == list("12123")


def test_a_release_separates_pages(open_cache, shared_redis):
    def serve(version):
        return visit(flask_factories(open_cache(shared_redis.url, version=version))["flask config"]("a"))[1]

    assert [serve(version) for version in (1, 2, 1)] == ["fwd=miss", "fwd=miss", "hit"]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_page_does_not_depend_on_its_first_visitors_session(is_async, browse, users, namespace):  # noqa: F811
    from django.core.cache import caches

    backend = {"BACKEND": "cachelayer.web.django.DjangoCache", "OPTIONS": {"namespace": namespace}}
    sessions = "django.contrib.sessions.backends.cache"
    with override_settings(CACHES={"default": backend | {"LOCATION": "memory://"}}, SESSION_ENGINE=sessions):
        django, visitors = Django(is_async), list(map(session_of, users))
        django.route(
            "", in_django.cached_view(caches["default"], 60, public=True)(lambda request: HttpResponse())
        )
        get = browse(django.app, is_async)
        assert get("/", visitors[0]).headers["cache-status"] == "cachelayer; fwd=miss"
        key = "django.contrib.sessions.cache" + visitors[0]["Cookie"].partition("=")[2]
        assert caches["default"].delete(key)
        assert get("/", visitors[1]).headers["cache-status"] == "cachelayer; hit"
        caches["default"].cache.close()


FLASK_DIFFERENCES = {
    "filter": lambda app, name: app.add_template_filter(lambda value: name, "money"),
    "url defaults": lambda app, name: app.url_defaults(lambda endpoint, values: values.update(to=name)),
    "url rule": lambda app, name: app.add_url_rule(f"/{name}", "other"),
    "json": lambda app, name: setattr(app.json, "sort_keys", name == "a"),
}


@pytest.mark.parametrize("set_up", FLASK_DIFFERENCES.values(), ids=FLASK_DIFFERENCES)
def test_what_a_factory_sets_up_in_flask_tells_apps_apart(set_up, cache):
    view = in_flask.cached_view(cache, 60)(lambda: "page")

    def create_app(name):
        (app := flask.Flask(__name__)).get("/")(view)
        set_up(app, name)
        return app

    assert [visit(create_app(name))[1] for name in "aba"] == ["fwd=miss", "fwd=miss", "hit"]


def test_a_filter_of_captured_templates_tells_apps_apart(cache):
    def create_app(name):
        app, templates = FastAPI(), jinja2.Environment()
        templates.filters["money"] = lambda value: name
        app.get("/")(cached_view(cache, 60)(lambda: templates.from_string("{{ 1|money }}").render()))
        return app

    assert [visit(create_app(name)) for name in "aba"] == [("a", "fwd=miss"), ("b", "fwd=miss"), ("a", "hit")]


def test_a_template_folder_that_a_factory_sets_counts(cache, tmp_path):
    view = in_flask.cached_view(cache, 60)(lambda: flask.render_template("index.html"))

    def deploy(text):
        (tmp_path / "index.html").write_text(text)
        for remembered in filter(lambda each: hasattr(each, "cache_clear"), vars(release).values()):
            remembered.cache_clear()  # A deploy starts a new process.
        (app := flask.Flask(__name__, template_folder=tmp_path)).get("/")(view)
        return visit(app)

    assert list(map(deploy, "aab")) == [("a", "fwd=miss"), ("a", "hit"), ("b", "fwd=miss")]


def test_a_recent_time_that_is_replaced_serves_no_old_page(cache):
    (app := FastAPI()).get("/")(cached_view(cache, 60)(lambda: app.state.launch.isoformat()))
    for seconds in (3, 2, 1):
        app.state.launch = datetime.now() - timedelta(seconds=seconds)
        assert visit(app) == (app.state.launch.isoformat(), "fwd=miss")


def test_a_task_in_the_state_costs_no_hits(cache, caplog):
    @asynccontextmanager
    async def lifespan(app):
        app.state.task = asyncio.create_task(asyncio.sleep(0))
        yield

    view, apps = cached_view(cache, 60)(lambda: 1), [FastAPI(lifespan=lifespan) for _ in range(2)]
    for app in apps:
        app.get("/")(view)
    assert ([visit(app)[1] for app in apps], caplog.text) == (["fwd=miss", "hit"], "")
