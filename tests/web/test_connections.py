"""Connections, rows and other objects that middleware and dependencies hand to a view."""

import functools
import sqlite3
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Annotated

import httpx
import pytest
from fastapi import Depends, FastAPI, Header, Request
from sqlalchemy import create_engine, text
from sqlalchemy.orm import Session

from cachelayer import ConfigError, UncacheableArgument
from cachelayer.web.fastapi import cached_view
from tests.web.test_fingerprints import Base, User


class Tenant:
    def __init__(self, name):
        self.db = sqlite3.connect(":memory:", check_same_thread=False)
        self.db.execute("CREATE TABLE invoice AS SELECT ? AS owner", [name])

    def invoices(self):
        return self.db.execute("SELECT owner FROM invoice").fetchone()[0]

    def close(self):
        self.db.close()


@pytest.fixture
def tenants():
    yield (made := [Tenant("north"), Tenant("south")])
    for tenant in made:
        tenant.close()


def test_a_tenant_with_a_connection_never_gets_anothers_page(site, tenants, caplog):
    """The requests are alike, as when a user switches between organisations."""
    order = iter(tenants * 2)
    site.framework.before(lambda request: next(order))
    site.page(lambda seen: seen.who().invoices())
    assert [site.get().text for _ in range(4)] == ["north", "south"] * 2
    (advice,) = caplog.messages
    assert ("__cache_key__" in advice, "ignore" in advice) == (True, False)


def test_following_that_advice_gives_hits(site, tenants):
    class Keyed(Tenant):
        __cache_key__ = Tenant.invoices

    for tenant in tenants:
        tenant.__class__ = Keyed
    order = iter(tenants * 2)
    site.framework.before(lambda request: next(order))
    site.page(lambda seen: seen.who().invoices())
    assert ([site.get().text for _ in range(4)], site.renders) == (["north", "south"] * 2, 2)


def open_session() -> Iterator[Session]:
    yield Session()


SessionDep = Annotated[Session, Depends(open_session)]


def test_connections_are_named_at_decoration_and_all_at_once(cache):
    def page(session: "SessionDep", client: httpx.AsyncClient = Depends(), db=Depends(open_session), n=1): ...  # noqa: B008

    with pytest.raises(ConfigError, match=r"ignore=\['session', 'client', 'db'\].*scope="):
        cached_view(cache, 60)(page)
    assert cached_view(cache, 60, ignore=["session", "client", "db"])(page).stats().loads == 0
    assert cached_view(cache, 60, key="{n}")(page).stats().loads == 0


def test_what_may_work_is_not_refused(cache):
    class Keyed(Session):
        def __cache_key__(self): ...

    def page(a: Keyed, b: Session | None, c: "Unknown", d: Session = None): ...  # noqa: F821

    def supplied_below(session: Session): ...

    for view in page, functools.wraps(supplied_below)(lambda: None):
        assert cached_view(cache, 60)(view).stats().loads == 0


async def test_arguments_that_cannot_be_compared_are_named_all_at_once(cache, tenants):
    @cached_view(cache, 60)
    async def page(request: Request, db, user): ...

    request = Request({"type": "http", "method": "GET", "headers": [], "path": "/", "query_string": b""})
    with pytest.raises(
        UncacheableArgument, match=r"ignore=\['db'\].*For 'user', give the class a __cache_key__"
    ):
        await page(request, db=tenants[0].db, user=SimpleNamespace(id=1, db=tenants[0].db))


def test_rows_and_plain_objects_are_arguments_by_content(cache, browse, tmp_path, cleanup):
    cleanup.callback((engine := create_engine(f"sqlite:///{tmp_path}/db")).dispose)
    Base.metadata.create_all(engine)

    def execute(statement):
        with engine.begin() as connection:
            connection.execute(text(statement))

    def get_session():
        with Session(engine) as session:
            yield session

    def current_user(session: Annotated[Session, Depends(get_session)], x_user: Annotated[int, Header()]):
        return session.get(User, x_user)

    class Paging:
        def __init__(self, request: Request, size: int = 10):
            self.request, self.size = request, size

    @(app := FastAPI()).get("/")
    @cached_view(cache, 60, ignore=["session"], public=True)
    def page(
        session: Annotated[Session, Depends(get_session)],
        user: Annotated[User, Depends(current_user)],
        paging: Annotated[Paging, Depends()],
    ):
        return f"{user.role} {paging.size} {paging.request.headers['Accept']}"

    def pages():
        return [get("/", {"X-User": user, "Accept": kind}).json() for user, kind in ("1a", "2a", "1b")]

    get = browse(app, is_asgi=True)
    execute("INSERT INTO user VALUES (1, 'admin'), (2, 'guest')")
    assert (pages() + pages(), page.stats().loads) == (["admin 10 a", "guest 10 a", "admin 10 b"] * 2, 3)
    execute("UPDATE user SET role = 'demoted' WHERE id = 1")
    assert pages() == ["demoted 10 a", "guest 10 a", "demoted 10 b"]
