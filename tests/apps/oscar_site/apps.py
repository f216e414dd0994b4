from django.apps import AppConfig
from django.conf import settings
from django.core.cache import cache as django_cache

from cachelayer.db.django import track


class SiteConfig(AppConfig):
    name = "tests.apps.oscar_site"

    def ready(self):
        self.tracker = track(django_cache.cache, ignore=getattr(settings, "UNTRACKED_TABLES", ()))
