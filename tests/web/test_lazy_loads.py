"""A page follows what its view loads lazily onto the user, so a demoted user loses the old page."""

from typing import Annotated

import pytest
from fastapi import Depends, FastAPI
from sqlalchemy import create_engine, select, text
from sqlalchemy.orm import Session, load_only

from cachelayer.web import django as in_django
from cachelayer.web.fastapi import cached_view
from tests.web.sites import Django
from tests.web.test_django import session_of, template, users  # noqa: F401
from tests.web.test_fingerprints import Base, Member, Team

READS = {
    "relationship": (lambda member: member.teams[0].name, "UPDATE team SET name = '2'"),
    "deferred column": (lambda member: str(member._level), "UPDATE member SET _level = 2"),
}


def pages(get, headers=None):
    """The first page, and the one that is served once the cache has settled."""
    first, *_, last = [get("/", headers) for _ in range(3)]
    return first.text.strip('"'), last.text.strip('"'), last.headers["Cache-Status"]


@pytest.mark.parametrize(("read", "demote"), READS.values(), ids=READS)
def test_sqlalchemy(read, demote, cache, browse, cleanup, tmp_path):
    cleanup.callback((engine := create_engine(f"sqlite:///{tmp_path}/db")).dispose)
    Base.metadata.create_all(engine)
    with Session(engine) as session, session.begin():
        session.add(Member(id=1, _level=1, teams=[Team(name="1")]))

    def current_member():
        with Session(engine) as session:
            yield session.scalars(select(Member).options(load_only(Member.id))).one()

    @(app := FastAPI()).get("/")
    @cached_view(cache, 60)
    def page(member: Annotated[Member, Depends(current_member)]):
        return read(member)

    get = browse(app, is_asgi=True)
    assert pages(get) == ("1", "1", "cachelayer; hit")
    with engine.begin() as connection:
        connection.execute(text(demote))
    assert pages(get) == ("2", "2", "cachelayer; hit")


@pytest.mark.parametrize("is_async", [False, True])
def test_djangos_permissions(is_async, cache, browse, users):  # noqa: F811
    from django.contrib.auth.models import Permission

    django, user = Django(is_async), users[0]
    user.user_permissions.add(Permission.objects.get(codename="view_user"))
    cached = in_django.cached_view(cache, 60)
    django.route("", cached(lambda request: template(request, "{{ perms.auth.view_user }}")))
    get, headers = browse(django.app, is_async), session_of(user)
    assert pages(get, headers) == ("True", "True", "cachelayer; hit")
    user.user_permissions.clear()
    assert pages(get, headers) == ("False", "False", "cachelayer; hit")
