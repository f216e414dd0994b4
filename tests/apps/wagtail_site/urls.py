from django.core.cache import cache as django_cache
from django.urls import include, path, re_path
from wagtail import urls, views

from cachelayer.web.django import cached_view

urlpatterns = [
    path("admin/", include("wagtail.admin.urls")),
    re_path(urls.serve_pattern, cached_view(django_cache.cache, "1h")(views.serve)),
    path("", include(urls)),
]
