"""What a response tells the caches in front of the app, and what it brings from those behind."""

import os
import threading
import time
from email.utils import formatdate
from wsgiref.simple_server import WSGIRequestHandler, make_server

import flask
import pytest
from fastapi import Depends, FastAPI, Response

from cachelayer.web import fastapi as in_fastapi
from cachelayer.web import flask as in_flask
from tests.support.web_servers import fetch, nginx
from tests.web.conftest import Site
from tests.web.sites import Answer, Flask

FOR_PROXIES = {
    "X-Accel-Expires": "60",
    "CDN-Cache-Control": "max-age=60",
    "Cloudflare-CDN-Cache-Control": "max-age=60",
    "Surrogate-Control": "max-age=60",
}
SHARED = {"Cache-Control": "public, max-age=30, s-maxage=60", **FOR_PROXIES}


def for_caches(response):
    return {name: response.headers[name] for name in SHARED if name in response.headers}


@pytest.mark.parametrize("ignore", [[], ["cookie:sessionid", "header:X-Token"]])
@pytest.mark.parametrize("stream", [False, True])
def test_a_personal_page_is_private_to_every_outer_cache(site, ignore, stream):
    site.page(lambda seen: Answer(headers=SHARED, stream=stream), ignore=ignore)
    for headers in [{"Cookie": "sessionid=1"}, {"X-Token": "1"}] * 2:
        assert for_caches(site.get(headers=headers)) == {"Cache-Control": "private, max-age=30"}
    assert for_caches(site.get()) == SHARED


@pytest.mark.parametrize("stream", [False, True])
def test_a_page_that_is_public_on_both_counts_stays_so(site, stream):
    site.page(lambda seen: Answer(headers=SHARED, stream=stream), public=True)
    assert [for_caches(site.get(headers={"Cookie": "id=1"})) for _ in range(2)] == [SHARED] * 2


def test_headers_from_a_dependency_or_beside_flasks_data_are_made_private_too(cache, browse):
    def stamp(response: Response):
        response.headers.update(SHARED)

    (api := FastAPI()).get("/", dependencies=[Depends(stamp)])(in_fastapi.cached_view(cache, 60)(lambda: 1))
    view = in_flask.cached_view(cache, 60)(lambda: ({}, SHARED))
    (app := flask.Flask(__name__)).get("/")(lambda: view())
    for get in [browse(api, is_asgi=True), browse(app)] * 2:
        assert for_caches(get("/", {"Cookie": "id=1"})) == {"Cache-Control": "private, max-age=30"}
        assert for_caches(get("/")) == SHARED


class Quiet(WSGIRequestHandler):
    def log_message(self, *args): ...


def test_nginx_keeps_a_public_page_and_no_personal_one(cache, browse, tmp_path, cleanup):
    site = Site(Flask(), cache, browse)
    site.page(lambda seen: Answer(seen.cookie("id") or "nobody", headers={"X-Accel-Expires": "60"}))
    server = cleanup.enter_context(make_server("127.0.0.1", 0, site.framework.app, handler_class=Quiet))
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    cleanup.callback(server.shutdown)
    location = f"""location / {{
        proxy_pass http://127.0.0.1:{server.server_port};
        proxy_cache pages; proxy_ignore_headers Vary; add_header X-Proxy $upstream_cache_status;
    }}"""
    user = "user root;" if os.geteuid() == 0 else ""  # Its workers must be able to write the cache.
    with nginx(tmp_path, location, "proxy_cache_path pages keys_zone=pages:1m;", user) as proxy:
        personal = [fetch(proxy, "/page/1", {"Cookie": f"id={who}"}).text for who in ["alice", "bob"] * 2]
        anonymous = [fetch(proxy, "/page/2").headers["X-Proxy"] for _ in range(2)]
    assert (personal, anonymous) == (["alice", "bob"] * 2, ["MISS", "HIT"])


def test_advice_never_names_a_credential_to_ignore(site, caplog):
    site.page()
    for name in ["session_token", "remember_token", "JSESSIONID"]:
        for number in range(4):
            site.get(headers={"Cookie": f"{name}={number}; odd_name={number}"})
    for number in range(4):
        site.get("/page/2", {"X-Api-Key": str(number)})
    assert "'cookie:session_token'" in caplog.text and "ignore" not in "".join(caplog.messages)


def test_a_responses_own_age_counts(site, clock):
    def body(seen):
        (age,) = seen.query("age")
        return Answer(str(site.renders), headers={"Cache-Control": "max-age=50", "Age": age})

    site.page(body)
    pages = [site.get("/page/1?age=40") for _ in range(2)]
    assert [(page.text, int(page.headers["age"]) >= 40) for page in pages] == [("1", True)] * 2
    clock.now += 11
    assert site.get("/page/1?age=40").text == "2"
    assert site.get("/page/1?age=50").headers["cache-status"].endswith("expired")
    assert site.get("/page/1?age=junk").headers["cache-status"].endswith("fwd=miss")


def test_age_counts_against_expires_too(site):
    now = time.time()
    headers = {
        "Date": formatdate(now, usegmt=True),
        "Expires": formatdate(now + 50, usegmt=True),
        "Age": "50",
    }
    site.page(lambda seen: Answer(headers=headers))
    assert site.get().headers["cache-status"].endswith("expired")


def test_a_page_with_s_maxage_is_stored_but_never_served_stale(site, clock, origin):
    def body(seen):
        return Answer(
            origin.read(), 200 if origin.value != "broken" else 502, {"Cache-Control": "s-maxage=5"}
        )

    site.page(body, stale_if_error=600, stale_while_revalidate=600)
    assert ([site.get().text for _ in range(2)], site.renders) == (["old"] * 2, 1)
    clock.now, origin.value = clock.now + 6, "broken"
    assert site.get().status_code == 502
