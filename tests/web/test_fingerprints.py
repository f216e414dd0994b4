"""Objects from middleware are alike only if a page made from them would be."""

import functools
import gettext
import logging
import sqlite3
import threading
import weakref
from types import MappingProxyType, MethodType, ModuleType, SimpleNamespace

import jinja2
import pytest
from sqlalchemy import ForeignKey, create_engine, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column, relationship, sessionmaker
from starlette.requests import Request
from starlette.templating import Jinja2Templates

from cachelayer.web.fingerprints.objects import fingerprint_of


class Base(DeclarativeBase): ...


class User(Base):
    __tablename__ = "user"
    id: Mapped[int] = mapped_column(primary_key=True)
    role: Mapped[str]


class Member(Base):
    __tablename__ = "member"
    id: Mapped[int] = mapped_column(primary_key=True)
    _level: Mapped[int]
    teams: Mapped[list["Team"]] = relationship(back_populates="member")


class Team(Base):
    __tablename__ = "team"
    name: Mapped[str] = mapped_column(primary_key=True)
    member_id: Mapped[int] = mapped_column(ForeignKey("member.id"))
    member: Mapped[Member] = relationship(back_populates="teams")


class Account(SimpleNamespace):
    def close(self): ...


class Tenant:
    def __init__(self, name):
        self.name, self.db = name, create_engine("sqlite://")

    def __cache_key__(self):
        return self.name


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


def with_attribute(value, name):
    value._viewer = name
    return value


def django_row(name):
    from django.contrib.auth.models import Group

    return with_attribute(Group(id=1), name)


def evaluated_queryset(name):
    (found := groups("x"))._result_cache = [django_row(name)]
    return found


@functools.cache
def class_for(name):
    class Repo:
        schema = name

    return Repo


def environment(name, place):
    getattr(made := jinja2.Environment(), place)["brand"] = Account(name=name)
    return made


def translations(name):
    (made := gettext.GNUTranslations())._catalog = {"Shop": name}
    return made


class Forgetful:
    def __getstate__(self):
        return {}


MAKERS = {
    "class from a factory": class_for,
    "instance of such a class": lambda name: class_for(name)(),
    "lambdas on one line": lambda name: (lambda: 1) if name == "a" else (lambda: 2),
    "methods on one line": lambda name: MethodType((lambda self: 1) if name == "a" else (lambda self: 2), 1),
    "function's attribute": lambda name: with_attribute(lambda: None, name),
    "function's own globals": lambda name: eval("lambda: name", {"name": name}),
    "lru_cache": lambda name: functools.lru_cache(lambda: name),
    "module made at run time": lambda name: with_attribute(ModuleType("settings"), name),
    "private on a row": lambda name: with_attribute(User(id=1), name),
    "Django's name on SQLAlchemy's row": lambda name: setattr(row := User(id=1), "_state", name) or row,
    "private on Django's row": django_row,
    "evaluated queryset": evaluated_queryset,
    "template global": lambda name: environment(name, "globals"),
    "template filter": lambda name: environment(name, "filters"),
    "translations": translations,
    "attribute that pickle drops": lambda name: with_attribute(Forgetful(), name),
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
    "templates": lambda name: Jinja2Templates(name),
    "a template": lambda name: jinja2.Template(name),
    "read-only mapping": lambda name: MappingProxyType({"name": name}),
    "large": lambda name: [*range(10_000), name],
    "own key as a last resort": lambda name: Tenant(name),
    "queryset": groups,
    "row": with_currency,
    "cycle": cycle,
}


@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
def test_alike_and_unlike(make):
    assert None is not fingerprint_of(make("a")) == fingerprint_of(make("a")) != fingerprint_of(make("b"))


def test_a_request_counts_only_if_it_is_watched(cleanup):
    cleanup.callback((db := sqlite3.connect(":memory:")).close)
    holder = SimpleNamespace(request=Request({"type": "http", "socket": db, "later": iter(x for x in "")}))
    assert fingerprint_of(holder) is None
    assert fingerprint_of(holder, [holder.request]) is not None


def test_a_row_that_a_commit_has_expired_is_read_again(cleanup):
    cleanup.callback((engine := create_engine("sqlite://")).dispose)
    Base.metadata.create_all(engine)
    with Session(engine) as session:
        session.add(user := User(id=1, role="admin"))
        session.commit()
        before = fingerprint_of(user)
        session.execute(text("UPDATE user SET role = 'guest'"))
        session.commit()
        assert None is not before != fingerprint_of(user)


def test_a_loaded_relationship_and_a_private_column_count():
    def member(team, level):
        return Member(id=1, _level=level, teams=[Team(name=team)])

    assert fingerprint_of(member("a", 1)) == fingerprint_of(member("a", 1))
    assert len({fingerprint_of(member(*each)) for each in [("a", 1), ("b", 1), ("a", 2)]} - {None}) == 3


def test_equal_parts_count_the_same_whether_or_not_they_are_one_object():
    part = ["x"]
    assert fingerprint_of([part, part]) == fingerprint_of([["x"], ["x"]])
    assert (
        len({fingerprint_of(each) for each in (1, True, 1.0, "1", [1], [True], (1,), {1}, 0.0, -0.0)}) == 10
    )


class Cell:
    reads = 0

    def __reduce__(self):
        Cell.reads += 1
        return Cell, ()


BULK = {
    "list": lambda: [Cell() for _ in range(1000)],
    "nested": lambda: {a: [{"cell": Cell()} for _ in range(40)] for a in range(40)},
}


@pytest.mark.parametrize("make", BULK.values(), ids=BULK)
def test_bulk_is_read_once_but_the_rest_of_its_holder_every_time(make):
    holder = SimpleNamespace(inner={"bulk": make(), "user": SimpleNamespace(name="ann")})
    first, Cell.reads = fingerprint_of(holder), 0
    assert (fingerprint_of(holder), Cell.reads) == (first, 0)
    holder.inner["user"].name = "bo"
    assert fingerprint_of(holder) != first
    holder.inner = {"bulk": make(), "user": SimpleNamespace(name="ann")}
    assert fingerprint_of(holder) == first


def test_a_holder_of_any_size_is_read_every_time():
    for size in range(90, 120):
        holder = SimpleNamespace(user="ann", **{f"n{n}": list(range(48)) for n in range(size)})
        before, holder.user = fingerprint_of([holder]), "bo"
        assert fingerprint_of([holder]) != before


def test_large_objects_are_neither_confused_nor_kept_alive():
    marker = Account()
    alive = weakref.ref(marker)
    fingerprint_of([marker, *range(6000)])
    del marker
    assert len({fingerprint_of([number] * 6000) for number in range(50)}) == 50
    assert alive() is None
    grown = list(range(6000))
    assert fingerprint_of(grown) != (grown.append(0) or fingerprint_of(grown))


def test_a_tenants_cache_or_wrapper_of_a_cached_function_counts(cache, open_cache):
    cached = cache.cached(ttl=60)(lambda: 1)

    def wrapped(name):
        return functools.wraps(cached)(lambda: name)

    assert (
        None
        is not fingerprint_of(wrapped("a"))
        == fingerprint_of(wrapped("a"))
        != fingerprint_of(wrapped("b"))
    )
    assert (
        None is not fingerprint_of(cache) == fingerprint_of(cache) != fingerprint_of(open_cache("memory://"))
    )
