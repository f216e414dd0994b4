"""A Wagtail site of one page, with either cache. This module is its settings and its URLs too."""

import os

from django.utils.functional import SimpleLazyObject

from benchmarks.site.apps import in_front
from benchmarks.site.pages import PAGE
from cachelayer.web.wsgi import CacheMiddleware

SECRET_KEY = "only for benchmarks"
ALLOWED_HOSTS = ["*"]
ROOT_URLCONF = __name__
STATIC_URL = "/static/"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": os.environ["SITE_DATABASE"]}}
# Memory is wagtail-cache's fastest backend.
CACHES = {"default": {"BACKEND": "django.core.cache.backends.locmem.LocMemCache", "TIMEOUT": 600}}
INSTALLED_APPS = ["wagtail", "wagtail.search", "django.contrib.auth", "django.contrib.contenttypes"]
MIGRATION_MODULES = dict.fromkeys(["wagtailcore", "wagtailsearch", "auth", "contenttypes"])  # They are slow.
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
_LOADER = "django.template.loaders.locmem.Loader", {"wagtailcore/page.html": PAGE.decode()}
TEMPLATES = [
    {"BACKEND": "django.template.backends.django.DjangoTemplates", "OPTIONS": {"loaders": [_LOADER]}}
]


def _wagtails_urls():
    from wagtail import urls

    return urls.urlpatterns


urlpatterns = SimpleLazyObject(_wagtails_urls)


def served_with_ours():
    return in_front(CacheMiddleware, _site())


def served_with_wagtail_cache():
    INSTALLED_APPS.append("wagtailcache")
    MIDDLEWARE.insert(0, "wagtailcache.cache.UpdateCacheMiddleware")
    MIDDLEWARE.append("wagtailcache.cache.FetchFromCacheMiddleware")
    return _site()


def _site():
    from django.core.management import call_command
    from django.core.wsgi import get_wsgi_application

    os.environ["DJANGO_SETTINGS_MODULE"] = __name__
    app = get_wsgi_application()
    call_command("migrate", run_syncdb=True, verbosity=0)
    from wagtail.models import Locale, Page, Site

    Locale.objects.create(language_code="en")
    home = Page.add_root(title="Root", slug="root").add_child(instance=Page(title="Home", slug="home"))
    home.add_child(instance=Page(title="News", slug="news"))
    Site.objects.create(hostname="example.org", root_page=home, is_default_site=True)
    return app
