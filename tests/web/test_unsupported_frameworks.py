"""With a framework that is too old, or whose private API has changed, views run uncached and say why."""

import inspect
import tomllib
from pathlib import Path

import flask
import pytest
from django.core.handlers.base import BaseHandler
from django.http import HttpResponseBase
from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection

from cachelayer.web.adapters import django_internals, fastapi_internals, flask_internals, support
from tests.web.conftest import Site
from tests.web.sites import FRAMEWORKS


@pytest.fixture(autouse=True)
def probe_again():
    from cachelayer.web.adapters import rest_framework

    modules = django_internals, fastapi_internals, flask_internals, rest_framework
    for module in modules:
        module.problem.cache_clear()
    yield
    for module in modules:
        module.problem.cache_clear()


def rename(monkeypatch, old, *classes):
    """Rename a private attribute throughout the classes' code, as a new release of a framework might."""

    def renamed(names):
        return tuple(f"{old}_v2" if name == old else name for name in names)

    for member in (member for cls in classes for member in vars(cls).values()):
        for function in (member.fget, member.fset) if isinstance(member, property) else [member]:
            if inspect.isfunction(function):
                code = function.__code__
                changed = code.replace(co_names=renamed(code.co_names), co_consts=renamed(code.co_consts))
                monkeypatch.setattr(function, "__code__", changed)


def rest_request():
    from rest_framework.request import Request

    return Request


CHANGES = {
    "flask": lambda patch: rename(patch, "_session", flask.ctx.RequestContext, flask.Flask),
    "fastapi": lambda patch: rename(patch, "_list", Headers, MutableHeaders),
    "starlette": lambda patch: rename(patch, "_cookies", HTTPConnection),
    "django": lambda patch: rename(patch, "_resource_closers", HttpResponseBase, BaseHandler),
    "drf": lambda patch: rename(patch, "_user", rest_request()),
}


def assert_runs_uncached(site):
    site.page(lambda seen: seen.cookie("name"), public=True)
    site.framework.add("limited", lambda seen: "", site.framework.rate_limit(site.cache, "1/m"))
    responses = [site.get(headers={"Cookie": f"name={name}"}) for name in "aba"]
    assert ([response.text for response in responses], site.renders) == (list("aba"), 3)
    assert {(each.headers["Cache-Status"], each.headers["Cache-Control"]) for each in responses} == {
        ("cachelayer; fwd=bypass; detail=unsupported-framework", "private")
    }
    assert [site.get("/limited/1").status_code for _ in range(2)] == [200, 429]


@pytest.mark.parametrize("framework", CHANGES)
def test_a_private_api_that_has_changed(framework, cache, browse, monkeypatch, caplog):
    CHANGES[framework](monkeypatch)
    assert_runs_uncached(Site(FRAMEWORKS[framework](), cache, browse))
    assert sum("has changed its private" in message for message in caplog.messages) == 1


def test_a_release_that_is_too_old(site, monkeypatch, caplog):
    monkeypatch.setattr(support.metadata, "version", lambda package: "0.9.1")
    assert_runs_uncached(site)
    assert sum("0.9.1 is too old. Upgrade it to" in message for message in caplog.messages) == 1


def test_the_oldest_releases_are_those_of_the_extras():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    for package, oldest in support.OLDEST.items():
        assert project["optional-dependencies"][package] == [f"{package}>={oldest}"]
