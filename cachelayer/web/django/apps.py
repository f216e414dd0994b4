"""Makes this package an app, so that Django finds its template tags."""

from django.apps import AppConfig


class CachelayerConfig(AppConfig):
    name = "cachelayer.web.django"
    label = "cachelayer"
