"""`cachelayer warm`, against sites on loopback."""

import gzip
import json
import socket
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import flask
import pytest
from werkzeug.serving import make_server

from cachelayer.admin.cli import main
from cachelayer.admin.warm import sitemaps
from cachelayer.admin.warm.client import read_url
from cachelayer.admin.warm.visits import judge
from cachelayer.web.wsgi import CacheMiddleware
from cachelayer_conformance.races import PATIENCE

MISS = 200, {"Cache-Status": "cachelayer; fwd=miss"}, b"page"
CHROME = {
    "Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,image/avif,image/webp,*/*;q=0.8",
    "Accept-Encoding": "gzip, deflate, br, zstd",
    "User-Agent": "Mozilla/5.0 (X11; Linux x86_64) Chrome/140.0.0.0",
    "Sec-Fetch-Mode": "navigate",
}


def run_server(server, cleanup):
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    cleanup.callback(server.server_close)
    cleanup.callback(server.shutdown)
    return f"http://127.0.0.1:{server.server_port}"


@pytest.fixture
def serve(cleanup):
    """An answer is a status, headers and a body, or a function of the handler. Other paths are misses."""

    def serve():
        site = SimpleNamespace(answers={}, seen=[])

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                site.seen.append(self.path)
                answer = site.answers.get(self.path, MISS)
                if answer := answer(self) if callable(answer) else answer:
                    status, headers, body = answer
                    self.send_response(status)
                    for header in ({"Content-Length": len(body)} | headers).items():
                        self.send_header(*header)
                    self.end_headers()
                    self.wfile.write(body)

            def log_message(self, *_):
                pass

        site.url = run_server(ThreadingHTTPServer(("127.0.0.1", 0), Handler), cleanup)
        return site

    return serve


@pytest.fixture
def warm(capsys):
    def warm(*arguments):
        capsys.readouterr()
        code = main(["warm", *map(str, arguments), "--json"])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, text=out + err, **json.loads(out))

    return warm


def urlset(*urls, root="urlset", item="url"):
    image = "<image:image><image:loc>http://127.0.0.1:1/a.png</image:loc></image:image>"
    items = "".join(f"<{item}><loc>\n {url} </loc>{image}</{item}>" for url in urls)
    return f'<?xml version="1.0"?><{root} xmlns:image="urn:image">{items}</{root}>'.encode()


def index(*urls):
    return urlset(*urls, root="sitemapindex", item="sitemap")


def test_what_it_warms_is_a_hit_for_browsers(warm, open_cache, cleanup):
    app = flask.Flask(__name__)
    app.get("/<name>")(lambda name: (name, {"Set-Cookie": "a=b"} if name == "basket" else {}))
    app.wsgi_app = CacheMiddleware(app.wsgi_app, open_cache("memory://"), 600, paths=["/*"])
    url = run_server(make_server("127.0.0.1", 0, app, threaded=True), cleanup)

    assert warm(f"{url}/café").warmed == 1
    done = warm(f"{url}/café", "--language", "ko-KR,ko;q=0.9", "--language", "en-US,en;q=0.9")
    assert (done.code, done.warmed, done.already_cached) == (0, 1, 1)
    for language in ("en-US,en;q=0.9", "ko-KR,ko;q=0.9"):
        headers = CHROME | {"Accept-Language": language}
        with app.test_client().get(f"{url}/caf%C3%A9", headers=headers) as response:
            assert response.headers["Cache-Status"] == "cachelayer; hit"
    done = warm(f"{url}/basket")
    assert (done.code, done.warmed, done.problems[0]["reason"]) == (3, 0, "set-cookie")


def test_it_follows_indexes_and_redirects_but_only_on_its_hosts(warm, serve):
    site, other = serve(), serve()
    pages = urlset(*(f"{site.url}{path}" for path in ("/a?x=1&amp;y=2", "/old", "/away")), f"{other.url}/b")
    indexed = f"{site.url}/sitemap.xml", f"{site.url}/pages.gz", f"{other.url}/more", f"{site.url}/text"
    site.answers = {
        "/sitemap.xml": (200, {}, index(*indexed)),
        "/pages.gz": (200, {"Content-Encoding": "gzip"}, gzip.compress(gzip.compress(pages))),
        "/text": (200, {}, f"{site.url}/c\r\n\n{site.url}/c\n".encode()),
        "/old": (301, {"Location": "new"}, b""),
        "/away": (302, {"Location": f"{other.url}/c"}, b""),
    }
    other.answers["/more"] = 200, {}, urlset()
    done = warm(f"{site.url}/sitemap.xml")
    assert (done.code, done.warmed, done.skipped, other.seen) == (3, 3, 3, [])
    assert {"/a?x=1&y=2", "/new", "/c"} < set(site.seen) and len(site.seen) == len(set(site.seen))
    done = warm("--sitemap", f"{site.url}/sitemap.xml", "--host", other.url.removeprefix("http://"))
    assert (done.code, done.warmed, sorted(other.seen)) == (0, 5, ["/b", "/c", "/more"])


def test_a_file_has_the_host_of_its_first_url(warm, serve, tmp_path):
    site, other, file = serve(), serve(), tmp_path / "map.gz"
    file.write_bytes(gzip.compress(urlset(f"{site.url}/a", f"{other.url}/b", file.as_uri())))
    done = warm(file)
    assert (done.code, done.skipped, done.failed, site.seen, other.seen) == (1, 1, 1, ["/a"], [])
    warm(file, "--host", other.url)
    assert (site.seen, other.seen) == (["/a"], ["/b"])


def test_sitemaps_have_limits(warm, serve, monkeypatch):
    monkeypatch.setattr(sitemaps, "MAX_BYTES", 5000)
    monkeypatch.setattr(sitemaps, "MAX_URLS", 2)
    site = serve()
    site.answers = {f"/{n}": (200, {}, index(f"{site.url}/{n + 1}")) for n in range(9)}
    for content, reason in [
        (b" " * 5001, "larger than"),
        (gzip.compress(b" " * 99_999), "larger than"),
        (gzip.compress(urlset())[:-9], "valid gzip"),
        (b'<!DOCTYPE urlset [<!ENTITY a "b">]><urlset/>', "DOCTYPE"),
        (b'<?xml version="1.0" encoding="none"?><urlset/>', "valid XML"),
        (b"<html></html>", "isn't a sitemap"),
        (b"", "valid XML"),
        (urlset(), "lists no pages"),
        (index(f"{site.url}/0"), "nested more than 3"),
        (urlset(*(f"{site.url}/page{n}" for n in range(9))), "more than 2 URLs"),
    ]:
        site.answers["/map"] = 200, {}, content
        done = warm("--sitemap", f"{site.url}/map")
        assert (done.code, reason in done.text) == (1, True), reason


def test_failures_are_counted_and_show_no_secrets(warm, serve, cleanup):
    site, closed = serve(), cleanup.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    site.answers = {
        "/error?key=hunter2": (503, MISS[1], b""),
        "/loop": (302, {"Location": "/loop"}, b""),
        "/odd": (302, {"Location": "mailto:hunter2"}, b""),
        "/short": (200, MISS[1] | {"Content-Length": 99}, b"page"),
        "/junk": lambda handler: handler.wfile.write(b"hunter2\r\n") and None,
    }
    done = warm(
        *(site.url + path for path in [*site.answers, "/"]), "http://{}:{}".format(*closed.getsockname())
    )
    assert (done.code, done.warmed, done.failed, "hunter2" in done.text) == (1, 1, 6, False)


def test_a_response_that_never_ends_is_given_up(warm, serve):
    def endless(handler):
        try:
            handler.wfile.write(b"HTTP/1.0 200 OK\r\nCache-Status: cachelayer; fwd=miss\r\n\r\n")
            while True:
                handler.wfile.write(b".")
        except OSError:
            return None

    (site := serve()).answers["/"] = endless
    done = warm(site.url, "--timeout", "50ms")
    assert (done.code, "took longer" in done.text) == (1, True)


def test_concurrency_is_bounded(warm, serve):
    site, together, room = serve(), threading.Barrier(3, timeout=PATIENCE), threading.Semaphore(3)

    def page(handler):
        if not room.acquire(blocking=False):
            return 503, {}, b""
        together.wait()
        room.release()
        return MISS

    site.answers = {f"/{number}": page for number in range(12)}
    assert warm(*(site.url + path for path in site.answers), "--concurrency", 3).warmed == 12


def test_a_terminal_gets_a_bar(serve, capsys, monkeypatch):
    site = serve()
    site.answers["/b"] = 200, {"Cache-Status": "cachelayer; fwd=bypass; detail=private\x1b[2J"}, b""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert main(["warm", f"{site.url}/a", f"{site.url}/b"]) == 3
    out, err = capsys.readouterr()
    assert err.endswith("###] 2/2\n")
    assert out == f"1 not cached: private\n  {site.url}/b\n1 warmed, 1 not cached.\n"


def test_bad_arguments_send_nothing(warm, serve):
    site = serve()
    with_password = site.url.replace("//", "//ann:hunter2@")
    for bad in (
        *(["/path"], ["missing.xml"], [with_password], ["http://[x"], ["--host", "a b"], ["--timeout", "x"]),
        *(["--concurrency", 0], ["--concurrency", 65], ["--language", "en\r\nX: y"], ["--language", ""]),
    ):
        done = warm(site.url, *bad)
        assert (done.code, "hunter2" in done.text) == (2, False), bad
    assert (warm().code, site.seen) == (2, [])


def test_urls_are_spelt_as_browsers_spell_them():
    assert str(read_url("HTTPS://Faß.example:443/a b?q=é#top")) == "https://xn--fa-hia.example/a%20b?q=%C3%A9"


@pytest.mark.parametrize(
    ("cache_status", "outcome"),
    [
        ("cachelayer; fwd=miss; collapsed", "warmed"),
        ("cachelayer; fwd=miss, CDN; fwd=uri-miss", "warmed"),
        ("cachelayer; hit; detail=stale", "already_cached"),
        ("cachelayer; fwd=miss, CDN; hit", "not_cached"),
        ("cachelayer; detail=fallback", "not_cached"),
        ("CDN; hit", "not_cached"),
        ("", "not_cached"),
    ],
)
def test_only_cachelayers_own_word_counts(cache_status, outcome):
    assert judge(200, cache_status)[0] == outcome
