import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from selenium.webdriver import Keys

from cachelayer import ConfigError
from cachelayer.admin.django import admin_urls
from cachelayer.admin.fastapi import admin_app
from cachelayer.admin.flask import admin_blueprint
from cachelayer_conformance.races import eventually
from tests.support.web_servers import fetch
from tests.web.conftest import TOKEN
from tests.web.sites import FRAMEWORKS

BEARER = {"Authorization": f"Bearer {TOKEN}"}
HTML = "<img src=x onerror=\"document.title='owned'\"> & <b>bold</b>"


@pytest.fixture(params=["flask", "fastapi", "django", "django-async"])
def mount(request, browse):
    from django.urls import include

    def mount(cache, **guard):
        site = FRAMEWORKS[request.param]()
        if request.param == "flask":
            site.app.register_blueprint(admin_blueprint(cache, **guard), url_prefix="/cache")
        elif request.param == "fastapi":
            site.app.mount("/cache", admin_app(cache, **guard))
        else:
            site.route("cache/", include(admin_urls(cache, **guard)))
        return browse(site.app, site.is_asgi)

    return mount


def test_it_cannot_be_mounted_without_a_guard(mount, cache):
    for guard in ({}, {"token": ""}, {"token": "short"}, {"authorize": True}):
        with pytest.raises(ConfigError):
            mount(cache, **guard)


def test_a_token_guards_everything(mount, cache):
    get = mount(cache, token=TOKEN)
    cache.set("key", "a secret value", 60, tags=[HTML])
    for wrong in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": TOKEN}):
        answers = [get("/cache/", wrong), get("/cache/api/state", wrong)]
        answers.append(get("/cache/api/invalidate", wrong, "POST", json={"everything": True}))
        assert [answer.status_code for answer in answers] == [401] * 3
    assert get("/cache/api/invalidate?everything=1", BEARER).status_code == 405
    for junk in (
        b"",
        b"{}",
        b'{"tags": "a"}',
        b'{"tags": []}',
        b'{"pages": ["news"]}',
        b'{"everything": "no"}',
        b"[" * 60_000,
        b" " * 99_999,
    ):
        assert get("/cache/api/invalidate", BEARER, "POST", content=junk).status_code == 400
    assert cache.get("key") and "secret" not in get("/cache/api/state", BEARER).text
    assert get("/cache/api/invalidate", BEARER, "POST", json={"tags": [HTML]}).json()["confirmed"] == 1
    assert cache.get("key") is None
    assert get("/cache/api/state", BEARER).json()["invalidations"][0]["targets"] == [["tag", HTML]]


def test_with_authorize_a_change_needs_proof_that_it_comes_from_the_page(mount, cache):
    async def authorize(request):
        return {"id=ann": "ann", "id=odd": object()}.get(request.headers.get("Cookie"))

    get, ann = mount(cache, authorize=authorize), {"Cookie": "id=ann"}
    assert [get("/cache/", who).status_code for who in ({}, {"Cookie": "id=odd"}, ann)] == [403, 403, 200]
    proofs = [{}, {"X-Cachelayer": "1", "Origin": "http://evil.example"}]
    proofs += [{"X-Cachelayer": "1", "Sec-Fetch-Site": "same-site"}]
    proofs += [{"X-Cachelayer": "1", "Origin": "http://example.org"}]
    answers = [
        get("/cache/api/invalidate", ann | proof, "POST", json={"everything": True}) for proof in proofs
    ]
    assert [answer.status_code for answer in answers] == [403, 403, 403, 200]
    (event,) = get("/cache/api/state", ann).json()["invalidations"]
    assert event["by"].startswith("ann, from ")


def test_a_dead_server_gives_503(mount, open_cache, server):
    get = mount(open_cache(server.url), token=TOKEN)
    server.kill()
    answers = [
        get("/cache/api/state", BEARER),
        get("/cache/api/invalidate", BEARER, "POST", json={"tags": ["a"]}),
    ]
    assert [(answer.status_code, server.address in answer.json()["error"]) for answer in answers] == [
        (503, True)
    ] * 2
    assert get("/cache/", BEARER).status_code == 200


def test_the_page_alone_listens_on_loopback_and_serves_metrics(shared_redis, open_cache, namespace):
    open_cache(shared_redis.url).get_or_load("key", list, 60)
    arguments = [
        "admin",
        "--url",
        shared_redis.url,
        "--namespace",
        namespace,
        "--port",
        "0",
        "--metrics",
        "--json",
    ]
    with subprocess.Popen(
        [sys.executable, "-m", "cachelayer", *arguments], stdout=subprocess.PIPE
    ) as process:
        try:
            url, token = json.loads(process.stdout.readline())["url"].split("/#token=")
            alone = SimpleNamespace(port=int(url.removeprefix("http://127.0.0.1:")))
            bearer = {"Authorization": f"Bearer {token}"}
            assert [fetch(alone, path).status for path in ("/", "/metrics", "/api/state")] == [401] * 3
            assert (
                json.loads(fetch(alone, "/api/invalidate", bearer, body='{"keys": ["key"]}').text)[
                    "confirmed"
                ]
                == 1
            )
            loads = f'cachelayer_loads_total{{cache="{namespace}",function="(other)"}} 1.0'
            assert loads in fetch(alone, "/metrics", bearer).text
        finally:
            process.terminate()
    assert process.returncode == 0


def test_an_operator_invalidates_by_keyboard_in_chromium(dashboard, chromium, server):
    def text(id_):
        return chromium.find_element("id", id_).text

    def renders():
        with ThreadPoolExecutor(8) as pool:
            pages = pool.map(lambda n: fetch(dashboard, "/agency/3"), range(60))
            return sum(page.headers["cache-status"] == "cachelayer; fwd=miss" for page in pages)

    def state():
        return json.loads(fetch(dashboard, "/cache/api/state", BEARER).text)

    eventually(lambda: not renders() and sum(each["local_hits"] > 0 for each in state()["processes"]) == 2)

    chromium.get(f"{dashboard.url}/cache")
    eventually(lambda: "Enter the token" in text("health"))
    chromium.switch_to.active_element.send_keys("a wrong one", Keys.ENTER)
    eventually(lambda: "token is wrong" in text("health"))
    chromium.find_element("id", "token").clear()
    chromium.find_element("id", "token").send_keys(TOKEN, Keys.ENTER)
    eventually(lambda: "dashboard.agency" in text("functions"))
    confirmed = f"{len(state()['processes'])} processes confirmed."  # The master counts if it used the cache.
    by_tag, by_function = Keys.HOME, Keys.END
    by_page = Keys.END + Keys.UP
    assert "/agency/3" in text("pages")
    for kind, name, expected_renders in [
        (by_tag, HTML, 0),
        (by_page, "/agency/*", 1),
        (by_function, "dashboard.agency", 1),
    ]:
        chromium.find_element("id", "name").clear()
        chromium.find_element("id", "kind").send_keys(kind, Keys.TAB, name, Keys.ENTER)
        eventually(lambda name=name: text("result") == f"Invalidated {name}; {confirmed}")
        eventually(lambda name=name: name in text("invalidations"))
        assert renders() == expected_renders
    chromium.find_element("css selector", "#pages [aria-label='Invalidate /agency/3']").send_keys(Keys.ENTER)
    eventually(lambda: text("result") == f"Invalidated /agency/3; {confirmed}")
    assert renders() == 1
    assert (chromium.title, chromium.find_elements("css selector", "img, b")) == ("cachelayer", [])

    chromium.execute_cdp_cmd(
        "Emulation.setDeviceMetricsOverride",
        {"width": 360, "height": 740, "deviceScaleFactor": 2, "mobile": True},
    )
    assert chromium.execute_script("return document.documentElement.scrollWidth") == 360
    errors = [entry["message"] for entry in chromium.get_log("browser") if entry["level"] == "SEVERE"]
    assert [error for error in errors if "401" not in error] == []
    server.kill()
    eventually(lambda: "No figures" in text("health"))
