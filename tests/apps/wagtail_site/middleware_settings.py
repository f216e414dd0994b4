"""Wagtail's own URLs, cached by the middleware."""

from tests.apps.wagtail_site.settings import *  # noqa: F403

ROOT_URLCONF = "tests.apps.wagtail_site.stock_urls"
MIDDLEWARE = [*MIDDLEWARE, "cachelayer.web.django.CacheMiddleware"]  # noqa: F405
CACHELAYER_PAGES = {"ttl": "10m"}
