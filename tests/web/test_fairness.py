"""People before crawlers, in the queue of `max_concurrent`."""

import asyncio
import threading

import flask
import httpx
import pytest
from fastapi import FastAPI, Request

from cachelayer import Cache, Overloaded
from cachelayer.core.fairness import CRAWLERS_TURN, HEAVY
from cachelayer.web import fastapi as for_fastapi
from cachelayer.web import flask as for_flask
from cachelayer_conformance.races import PATIENCE, eventually, joiners, queued, results, start
from tests.support.web_servers import fetch, gunicorn

CHROME = "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 Chrome/140.0.0.0 Safari/537.36"
FIREFOX = "Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0"
BOT = "Mozilla/5.0 (compatible; Googlebot/2.1; +http://www.google.com/bot.html)"


class Site:
    """One permit, which the page "first" keeps until `finish`. A page's first letter names its client."""

    def __init__(self, cache, **options):
        self.cache, self.app, self.tasks, self.order = cache, FastAPI(), {}, []
        self.may_end, self.inside = asyncio.Event(), None

        @self.app.get("/{name}")
        @for_fastapi.cached_view(cache, 60, **options)
        async def page(name: str):
            self.order.append(name)
            await self.may_end.wait()
            return await self.inside(name) if self.inside else name

    async def _get(self, name, address, headers):
        transport = httpx.ASGITransport(self.app, client=(address, 1))
        async with httpx.AsyncClient(transport=transport, base_url="http://site") as client:
            return (await client.get(f"/{name}", headers=headers)).status_code

    async def ask(self, names, agent=CHROME, address=None, forwarded_for=None):
        """Return when each request in turn is waiting or answered."""
        for name in names.split():
            headers = {"User-Agent": agent} | ({"X-Forwarded-For": forwarded_for} if forwarded_for else {})
            task = asyncio.create_task(self._get(name, address or f"10.0.0.{ord(name[0])}", headers))
            self.tasks[task] = name
            await self.settle()

    async def settle(self):
        def accounted_for():
            done = sum(task.done() for task in self.tasks)
            return done + len(self.order) + queued(self.cache) + joiners(self.cache)

        async with asyncio.timeout(PATIENCE):
            while accounted_for() != len(self.tasks):
                await asyncio.sleep(0)

    async def finish(self):
        """Return the pages that were rendered after the first, and those that were refused."""
        self.may_end.set()
        statuses = await asyncio.wait_for(asyncio.gather(*self.tasks), PATIENCE)
        refused = [name for name, status in zip(self.tasks.values(), statuses, strict=True) if status == 503]
        assert statuses.count(200) + len(refused) == len(statuses)
        return " ".join(self.order[1:]), " ".join(refused)


@pytest.fixture
def busy(open_cache):
    async def make(url="memory://", **options):
        site = Site(open_cache(url), **({} if "?" in url else {"max_concurrent": 1}), **options)
        await site.ask("first")
        return site

    return make


def many(letter, number):
    return " ".join(f"{letter}{n}" for n in range(number))


async def test_a_person_passes_a_heavy_client_and_a_crawler_goes_last(busy):
    site = await busy()
    await site.ask("b1", BOT)
    await site.ask("h1 h2 h3 p1")
    assert await site.finish() == ("p1 h1 h2 h3 b1", "")


async def test_heavy_clients_take_turns(busy):
    site = await busy()
    await site.ask(f"{many('a', 2 * HEAVY)} {many('b', HEAVY)}")
    order, _ = await site.finish()
    assert "".join(name[0] for name in order.split()) == "ab" * HEAVY + "a" * HEAVY


async def test_a_full_queue_refuses_crawlers_and_then_the_heaviest(busy):
    site = await busy(max_queued=4)
    await site.ask("b1", BOT)
    await site.ask("h1 h2 h3 p1 q1 h4")
    await site.ask("b2", BOT)
    assert await site.finish() == ("p1 q1 h1 h2", "b1 h3 h4 b2")


async def test_among_equals_the_latest_is_refused(busy):
    site = await busy(max_queued=2)
    await site.ask("p1 q1 r1")
    assert await site.finish() == ("p1 q1", "r1")


async def test_a_crawler_is_not_starved_by_a_heavy_client(busy):
    site = await busy(max_queued=CRAWLERS_TURN + 5)
    await site.ask(many("h", CRAWLERS_TURN + 5))
    await site.ask("b1", BOT)
    order, refused = await site.finish()
    assert (order.split().index("b1"), refused) == (CRAWLERS_TURN, f"h{CRAWLERS_TURN + 4}")


async def test_once_a_person_has_passed_a_crawl_the_last_permit_is_kept_for_people(open_cache):
    site = Site(open_cache("memory://"), max_concurrent=3, max_queued=4)
    gates = {name: asyncio.Event() for name in f"{many('b', 8)} p1 p2".split()}
    site.may_end.set()
    site.inside = lambda name: gates[name].wait()

    async def end(name):
        gates[name].set()
        await next(task for task, its_name in site.tasks.items() if its_name == name)
        site.order.remove(name)
        await site.settle()

    await site.ask(many("b", 6), BOT)
    await site.ask("p1")
    await end("b0")
    await end("p1")
    await site.ask("b6 b7", BOT)
    assert (site.order, queued(site.cache)) == (["b1", "b2"], 4)
    await site.ask("p2")
    assert site.order == ["b1", "b2", "p2"]
    for gate in gates.values():
        gate.set()
    assert (await site.finish())[1] == "b7"


async def test_a_client_that_is_refused_again_and_again_waits_ever_longer_for_the_answer(busy, monkeypatch):
    site, pauses = await busy(max_queued=0), []

    async def sleep(seconds):
        pauses.append(seconds)

    monkeypatch.setattr(site.cache._engine.asyncio, "sleep", sleep)
    await site.ask(f"{many('h', 110)} p1")
    assert (len(pauses), pauses[0], pauses[-1], sorted(pauses)) == (109, 0.01, 1, pauses)
    await site.finish()


async def test_the_log_says_once_that_crawlers_are_refused(busy, caplog):
    site = await busy(max_queued=0)
    await site.ask("p1")
    assert "crawlers" not in caplog.text
    await site.ask("b1 b2", BOT)
    await site.finish()
    assert caplog.text.count("crawlers are being refused") == 1


async def test_a_client_gains_nothing_by_changing_its_headers(busy):
    site = await busy(max_queued=4)
    for number in range(4):
        await site.ask(f"h{number}", f"{CHROME} {number}", forwarded_for=f"192.0.2.{number}")
    await site.ask("p1 p2")
    assert await site.finish() == ("p1 p2 h0 h1", "h2 h3")


@pytest.mark.parametrize("person", [{"agent": FIREFOX}, {"forwarded_for": "192.0.2.2"}])
async def test_people_behind_an_untrusted_proxy_are_still_told_apart(busy, caplog, person):
    site = await busy(max_queued=3)
    await site.ask("h1 h2 h3", address="10.0.0.1", forwarded_for="192.0.2.1")
    await site.ask("p1", address="10.0.0.1", **{"forwarded_for": "192.0.2.1", **person})
    assert await site.finish() == ("p1 h1 h2", "h3")
    assert "share its part of max_concurrent's queue" in caplog.text


async def test_a_trusted_proxy_gives_the_address(busy, caplog):
    site = await busy(trusted_proxies=["10.0.0.1"])
    for number in range(3):
        await site.ask(f"h{number}", f"{CHROME} {number}", "10.0.0.1", "192.0.2.1")
    await site.ask("p1", CHROME, "10.0.0.1", "192.0.2.2")
    assert (await site.finish(), "proxy" in caplog.text) == (("p1 h0 h1 h2", ""), False)


async def test_without_a_limit_nobody_is_identified(open_cache, caplog, monkeypatch):
    monkeypatch.delattr("cachelayer.web.pages.visitors._client_of")
    site = Site(open_cache("memory://"))
    await site.ask("first p1 p1", forwarded_for="192.0.2.1")
    assert (await site.finish(), "proxy" in caplog.text) == (("p1", ""), False)


async def test_a_person_who_joins_a_crawlers_render_keeps_a_persons_place(busy):
    site = await busy(max_queued=3)
    await site.ask("b1 b2 b3", BOT)
    await site.ask("b3", address="10.0.1.1")
    await site.ask("p1")
    assert await site.finish() == ("b3 p1 b1", "b2")


async def test_a_person_who_joins_a_crawlers_render_does_not_share_its_timeout(busy):
    site = await busy()
    await site.ask("b1", BOT)
    await site.ask("b1", address="10.0.1.1")
    (permit,) = site.cache._engine.bulkhead._queue
    permit.answered.set()  # As when its time is up.
    await list(site.tasks)[1]
    await site.settle()
    assert await site.finish() == ("b1", "b1")


async def test_functions_keep_their_order_and_their_places(busy):
    site, order = await busy("memory://?max_concurrent=1&max_queued=3"), []
    loads = [
        asyncio.create_task(site.cache.aio.get_or_load(n, lambda n=n: order.append(n), 60)) for n in range(4)
    ]
    with pytest.raises(Overloaded):
        await loads.pop()
    assert await site._get("p1", "10.0.1.1", {"User-Agent": CHROME}) == 503
    await site.finish()
    await asyncio.gather(*loads)
    assert order == [0, 1, 2]


async def test_a_crawlers_inner_loads_go_first_and_are_never_refused(busy):
    site = await busy("memory://?max_concurrent=1&max_queued=2")

    @site.cache.cached(60, name="part", max_concurrent=1, max_queued=0)
    async def part(name, number):
        await asyncio.sleep(0)

    site.inside = lambda name: asyncio.gather(*[part(name, number) for number in range(3)])
    await site.ask("b1", BOT)
    await site.ask("p1")
    assert await site.finish() == ("p1 b1", "")


async def test_a_limited_view_inside_a_cached_one_does_not_split_the_outer_page(open_cache):
    cache, site = open_cache("memory://"), Site(open_cache("memory://"))
    site.app = FastAPI()

    @site.app.get("/{name}")
    @for_fastapi.cached_view(cache, 60, name="outer")
    @for_fastapi.cached_view(cache, 60, name="inner", max_concurrent=1)
    async def page(name: str, request: Request):
        return name

    for address, agent in (("10.0.0.1", CHROME), ("10.0.0.2", FIREFOX)):
        assert await site._get("page", address, {"User-Agent": agent}) == 200
    assert page.stats().loads == 1


def threaded_app():
    app, cache, may_end = flask.Flask(__name__), Cache("memory://"), threading.Event()

    @app.get("/page/<name>")
    @for_flask.cached_view(cache, 60, max_concurrent=1)
    def page(name):
        assert may_end.wait(PATIENCE)
        return name

    app.get("/finish", endpoint="finish")(lambda: may_end.set() or "")
    return app


def test_crawlers_leave_some_of_gunicorns_threads_free():
    with gunicorn(f"{__name__}:threaded_app()", "--workers", 1, "--threads", 4) as server:
        crawl = [start(fetch, server, f"/page/{number}", {"User-Agent": BOT}) for number in range(8)]
        eventually(lambda: sum(request.done() for request in crawl) == 5)
        person = start(fetch, server, "/page/mine", {"User-Agent": CHROME}, "127.0.0.2")
        eventually(lambda: sum(request.done() for request in crawl) == 6)
        fetch(server, "/finish")
        assert [page.status for page in results([person])] == [200]
        assert sorted(page.status for page in results(crawl)) == [200] * 2 + [503] * 6


def test_a_backlog_in_the_server_counts_as_a_full_queue(open_cache, origin, monkeypatch):
    app, cache, backlog = flask.Flask(__name__), open_cache("memory://"), 0
    app.get("/<name>")(for_flask.cached_view(cache, 60, max_concurrent=1)(lambda name: origin.read()))
    monkeypatch.setattr("cachelayer.web.pages.visitors._thread_pool", lambda: (2, backlog))

    def get(name, address):
        return app.test_client().get(f"/{name}", environ_base={"REMOTE_ADDR": address}).status_code

    gate = origin.pause()
    calls = [start(get, "first", "10.0.0.1")]
    gate.wait()
    for name in ("h1", "h2"):  # A burst is not refused.
        calls.append(start(get, name, "10.0.0.1"))
        eventually(lambda: queued(cache) == len(calls) - 1)
    backlog = 101
    calls.append(start(get, "p1", "10.0.0.2"))
    eventually(calls[2].done)
    gate.open()
    assert results(calls) == [200, 200, 503, 200]
