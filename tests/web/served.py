"""The sites that real servers run."""

import os

from cachelayer import Cache
from cachelayer.traffic import WaitingRoom
from cachelayer.web.middleware import waiting_room
from cachelayer.web.wsgi import WaitingRoomMiddleware
from tests.web import django_project
from tests.web.sites import FRAMEWORKS
from tests.web.test_privacy import IDENTITIES


def app():
    if os.environ["FRAMEWORK"].startswith(("django", "drf")):
        django_project.configure(":memory:")  # Workers share pages only if they name one database.
    site, cache = FRAMEWORKS[os.environ["FRAMEWORK"]](), Cache()
    cache.get("so that a preloaded cache has been used before the fork")
    bodies = {f"page{number}": read for number, (_, read) in enumerate(IDENTITIES.values())}
    bodies["login"] = lambda seen: seen.session().update({"name": seen.query("name")[0]})
    bodies["session"] = lambda seen: seen.session()["name"]
    for name, body in bodies.items():
        site.add(name, body, site.cached_view(cache, 600, name=name))
    return site.app


def sale():
    site = FRAMEWORKS["flask"]()
    site.add("page", lambda seen: "Welcome", lambda view: view)
    room = WaitingRoom(Cache(), "sale", capacity=1)
    waiting_room._LONGEST_POLL = 1
    return WaitingRoomMiddleware(site.app, room, secret="a secret for the tests")
