from django.apps import AppConfig
from django.core.cache import cache as django_cache

from cachelayer.db.django import track


class SiteConfig(AppConfig):
    name = "tests.apps.wagtail_site"

    def ready(self):
        self.tracker = track(django_cache.cache)
