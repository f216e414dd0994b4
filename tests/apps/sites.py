"""A site in two gunicorn workers, and the people who visit it."""

import os
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch
from urllib.parse import urljoin
from uuid import uuid4

import httpx
import psycopg
from bs4 import BeautifulSoup

from tests.support.web_servers import gunicorn

ROOT = Path(__file__).parents[2]
HIT = "cachelayer; hit"


class Site(ExitStack):
    """One of the packages beside this file, with a new database and a new namespace."""

    def __init__(self, package, postgres, redis, media, copy_of=None, settings="settings"):
        super().__init__()
        self.package, self._port = package, postgres.port
        self.database = f"site_{uuid4().hex}"
        self.has_triggers = False
        self._environment = {
            "DJANGO_SETTINGS_MODULE": f"tests.apps.{package}.{settings}",
            "SITE_POSTGRES_PORT": str(postgres.port),
            "SITE_DATABASE": self.database,
            "SITE_CACHE": f"{redis.url}?namespace={self.database}&timeout=5",
            "SITE_MEDIA": str(media),
        }
        template = copy_of.database if copy_of else "template0"
        with self._connect("postgres") as connection:
            connection.execute(f"CREATE DATABASE {self.database} TEMPLATE {template} ENCODING 'UTF8'")

    def _connect(self, database):
        return psycopg.connect(
            host="127.0.0.1", port=self._port, user="postgres", dbname=database, autocommit=True
        )

    def sql(self, statement, *parameters):
        """Run a statement as another program would, with no Django and no cachelayer."""
        with self._connect(self.database) as connection:
            connection.execute(statement, parameters)

    def manage(self, *arguments):
        command = [sys.executable, "-m", "django", *arguments, "--verbosity=0"]
        subprocess.run(command, cwd=ROOT, env=os.environ | self._environment, check=True)

    def seed(self):
        self.manage("shell", "-c", f"from tests.apps.{self.package}.seed import seed; seed()")

    def install_triggers(self):
        config = f"django.apps.apps.get_app_config({self.package!r})"
        self.manage("shell", "-c", f"import django.apps; {config}.tracker.install_triggers()")
        self.has_triggers = True

    def serve(self):
        with patch.dict(os.environ, self._environment):
            application = "django.core.wsgi:get_wsgi_application()"
            self._server = self.enter_context(gunicorn(application, "--chdir", ROOT, "--preload"))
        return self

    def visitor(self):
        return self.enter_context(Visitor(self._server.url))


class Visitor(httpx.Client):
    """Keeps cookies and fills in forms. Each request has a new connection, so both workers get some."""

    def __init__(self, url):
        super().__init__(base_url=url, timeout=60, trust_env=False, verify=False)  # It has no TLS to set up.

    def cached(self, path):
        """Ask for a page until it is stored, and return the hit."""
        # A first render may write what it has read, such as a thumbnail's record, and so not be stored.
        for _ in range(4):
            page = self.get(path)
            if is_hit(page):
                return page
        raise AssertionError(f"{path} is no hit: {page.status_code}, {page.headers.get('cache-status')}")

    def submit(self, path, selector, changes=None):
        """Open a page, and send the form that `selector` finds, with some fields changed."""
        form = html(self.get(path).raise_for_status()).select_one(selector)
        fields = dict(_fields(form)) | (changes or {})
        response = self.post(urljoin(path, form.get("action", "")), data=fields)
        assert response.status_code == 302, texts(response, ".errorlist, .error-message, .error-block")
        return response


def _fields(form):
    for field in form.select("input[name], textarea[name], select[name]"):
        name, kind = field["name"], field.get("type")
        if field.name == "textarea":
            yield name, field.text.strip()
        elif field.name == "select":
            yield name, [option["value"] for option in field.select("option[selected]")]
        elif kind in ("checkbox", "radio"):
            if field.has_attr("checked"):
                yield name, field.get("value", "on")
        elif kind not in ("file", "submit"):
            yield name, field.get("value", "")


def is_hit(page):
    return page.headers.get("cache-status") == HIT


def html(page):
    return BeautifulSoup(page.text, "html.parser")


def texts(page, selector):
    return [" ".join(element.text.split()) for element in html(page).select(selector)]


LANGUAGES = "en-GB,en;q=0.9", "en-US,en;q=0.9", "ko-KR,ko;q=0.9,en;q=0.8", "de,en-US;q=0.7,en;q=0.3"
COOKIES = (
    *("_ga", "_ga_7QX2", "_gid", "_fbp", "_gcl_au", "OptanonConsent", "CookieConsent", "__stripe_mid"),
    *("intercom-id-x1", "__zlcmid", "_hjSessionUser_31", "_vwo_uuid_v2", "wcs_bt", "csrftoken", "sessionid"),
)


def new_browser(site, chance):
    """Someone who has never been here, or whose session has ended, with what vendors' scripts have set."""
    browser = site.visitor()
    browser.headers["User-Agent"] = f"Mozilla/5.0 (X11; Linux x86_64) Chrome/{chance.randrange(120, 150)}.0"
    browser.headers["Accept"] = "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"
    browser.headers["Accept-Language"] = chance.choice(LANGUAGES)
    if referrer := chance.choice([None, "https://www.google.com/", "https://search.naver.com/"]):
        browser.headers["Referer"] = referrer
    for name in chance.sample(COOKIES, chance.randrange(len(COOKIES))):
        browser.cookies.set(name, chance.randbytes(16).hex(), "127.0.0.1")
    return browser
