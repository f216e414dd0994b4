"""Objects from middleware are alike only if a page made from them would be."""

import logging
import sqlite3
import threading
from types import SimpleNamespace

import pytest
from sqlalchemy import create_engine, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, sessionmaker
from starlette.requests import Request
from starlette.templating import Jinja2Templates

from cachelayer.web.portraits import portrait


class Base(DeclarativeBase): ...


class User(Base):
    __tablename__ = "user"
    id: Mapped[int] = mapped_column(primary_key=True)
    role: Mapped[str]


class Account(SimpleNamespace):
    def close(self): ...


def groups(name):
    from django.contrib.auth.models import Group

    return Group.objects.filter(name=name)


def with_currency(name):
    (user := User(id=1, role="a")).currency = name
    return user


def cycle(name):
    holder = SimpleNamespace(name=name)
    holder.me = holder
    return holder


MAKERS = {
    "set": lambda name: {name, "other"},
    "closure": lambda name: lambda: name,
    "closable": lambda name: [Account(name=name)],
    "with tools": lambda name: [
        name,
        threading.Lock(),
        logging.getLogger(),
        Jinja2Templates("."),
        sessionmaker(),
    ],
    "with a connection": lambda name: SimpleNamespace(name=name, db=create_engine("sqlite://")),
    "queryset": groups,
    "row": with_currency,
    "cycle": cycle,
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_alike_and_unlike(make):
    assert None is not portrait(make("a")) == portrait(make("a")) != portrait(make("b"))


def test_a_request_counts_only_if_it_is_watched(cleanup):
    cleanup.callback((db := sqlite3.connect(":memory:")).close)
    holder = SimpleNamespace(request=Request({"type": "http", "socket": db, "later": iter(x for x in "")}))
    assert (portrait(holder), portrait(list(range(10_000)))) == (None, None)
    assert portrait(holder, [holder.request]) is not None


def test_a_row_that_a_commit_has_expired_is_read_again(cleanup):
    cleanup.callback((engine := create_engine("sqlite://")).dispose)
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        session.add(user := User(id=1, role="admin"))
        session.commit()
        before = portrait(user)
        session.execute(text("UPDATE user SET role = 'guest'"))
        session.commit()
        assert None is not before != portrait(user)
