"""The cache beneath `DjangoCache` follows the tenant, the language and the release."""

import pytest
from django.core.cache import caches
from django.core.cache.utils import make_template_fragment_key
from django.template import engines
from django.test import override_settings
from django.utils import timezone, translation

from cachelayer.web.django import backend
from cachelayer_conformance.scopes import as_tenant, tenant


def tenants_key(key, prefix, version):
    return f"{tenant.get()}:{prefix}:{version}:{key}"


@pytest.fixture
def deploy(url, namespace, cleanup):
    def deploy(release="1", **more):
        options = {"namespace": namespace, "timeout": 5, "version": release}
        params = {"BACKEND": "cachelayer.web.django.DjangoCache", "LOCATION": url, "OPTIONS": options}
        cleanup.enter_context(override_settings(CACHES={"default": params | more}))
        cleanup.callback(caches["default"].cache.close)
        return caches["default"]

    yield deploy
    backend._shared.clear()


def render_fragment(word):
    template = engines["django"].from_string("{% load cache %}{% cache 60 menu %}{{ word }}{% endcache %}")
    return template.render({"word": word})


def test_a_key_function_is_the_scope(deploy):
    django_cache = deploy(KEY_FUNCTION=f"{__name__}.tenants_key")
    cache = django_cache.cache
    who = cache.cached(60)(lambda: tenant.get())
    for read in (who, lambda: cache.get_or_load("who", tenant.get, 60)):
        assert [as_tenant(name, read) for name in ("north", "south", "north")] == ["north", "south", "north"]
    assert who.stats().loads == 2
    as_tenant("north", django_cache.set, "key", 1)
    as_tenant("south", django_cache.delete, "key")
    assert as_tenant("north", django_cache.get, "key") == 1


def test_the_language_and_time_zone_separate_functions_but_not_keys(deploy):
    django_cache = deploy()
    cache = django_cache.cache
    yes = cache.cached(60)(lambda: (translation.gettext("Yes"), timezone.get_current_timezone_name()))
    with translation.override("de"), timezone.override("Europe/Berlin"):
        assert yes() == ("Ja", "Europe/Berlin")
        django_cache.set("session", 1)
        cache.set("value", 2, 60)
    with translation.override("fr"):
        for zone in ("Europe/Berlin", "Europe/Paris"):
            with timezone.override(zone):
                assert yes() == ("Oui", zone)
        assert (django_cache.get("session"), cache.get("value")) == (1, 2)


def test_a_fragment_is_kept_for_each_release_and_language_and_deleted_in_all(deploy):
    def render_both(word):
        with translation.override("de"):
            german = render_fragment(f"{word} de")
        return german, render_fragment(word)

    deploy("1").set("session", "kept")
    assert render_both("old") == render_both("unused") == ("old de", "old")
    django_cache = deploy("2")
    assert render_both("new") == ("new de", "new")
    assert django_cache.get("session") == "kept"
    key = make_template_fragment_key("menu")
    assert (django_cache.get(key), django_cache.delete(key)) == ("new", True)
    assert render_both("next") == ("next de", "next")
    deploy("1")
    assert render_both("last") == ("last de", "last")
