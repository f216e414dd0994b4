"""Oscar's own URLs, cached by the middleware."""

from tests.apps.oscar_site.settings import *  # noqa: F403

ROOT_URLCONF = "tests.apps.oscar_site.stock_urls"
MIDDLEWARE = [*MIDDLEWARE, "cachelayer.web.django.CacheMiddleware"]  # noqa: F405
# Each product page would record the visit in a cookie, and count it in a table.
CACHELAYER_PAGES = {"ttl": "10m", "ignore": ["set-cookie:oscar_history"]}
UNTRACKED_TABLES = ["analytics_productrecord"]
