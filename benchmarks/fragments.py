"""A template with one cached block, on a hit."""

from uuid import uuid4

import flask
import flask_caching
from django import setup
from django.conf import settings
from django.core.cache import caches
from django.template import Context, Engine
from django.test import override_settings

from benchmarks.timing import compare, heading
from cachelayer import Cache
from cachelayer.web.jinja import cache_fragments

BODY = "{% for link in links %}<li><a href='/{{ link }}'>{{ link }}</a></li>{% endfor %}"
VARIABLES = {"section": "news", "links": [f"page-{number}" for number in range(50)]}


def django(url):
    def ours(**options):
        options["namespace"] = uuid4().hex
        return {"BACKEND": "cachelayer.web.django.DjangoCache", "LOCATION": url, "OPTIONS": options}

    peer = {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": url}
    backends = {"default": peer, "shared": ours(), "local": ours(local_entries=1000)}
    libraries = {
        "cache": "django.templatetags.cache",
        "cachelayer": "cachelayer.web.django.templatetags.cachelayer",
    }

    def template(tag, alias):
        source = f'{{% {tag} 600 menu section using="{alias}" %}}{BODY}{{% end{tag} %}}'
        return Engine(libraries=libraries).from_string("{% load cache cachelayer %}" + source)

    with override_settings(CACHES=backends):
        for alias, tiers in (("local", "local hit"), ("shared", "Redis hit")):
            names = {"ours": template("cached", alias), "peer": template("cache", "default")}
            calls = [f"{name}.render(context)" for name in names]
            peer_name = "`{% cache %}` on django-redis"
            compare(f"Django, {tiers}", peer_name, *calls, {**names, "context": Context(VARIABLES)})
            caches[alias].cache.close()


def jinja(url):
    theirs = flask.Flask(__name__)
    flask_caching.Cache(theirs, config={"CACHE_TYPE": "RedisCache", "CACHE_REDIS_URL": url})
    peer = theirs.jinja_env.from_string(f'{{% cache 600, "menu", section %}}{BODY}{{% endcache %}}')
    for options, tiers in (({}, "local hit"), ({"local_entries": 0}, "Redis hit")):
        app = flask.Flask(__name__)
        with Cache(url, namespace=uuid4().hex, **options) as cache, theirs.app_context():
            cache_fragments(app.jinja_env, cache)
            ours = app.jinja_env.from_string(f'{{% cached 600, "menu", section %}}{BODY}{{% endcached %}}')
            names = {"ours": ours, "peer": peer, "variables": VARIABLES}
            calls = "ours.render(variables)", "peer.render(variables)"
            compare(f"Jinja, {tiers}", "Flask-Caching", *calls, names)


def main(server):
    if not settings.configured:
        settings.configure()
    settings.SECRET_KEY = uuid4().hex
    setup()
    heading("A fragment of 2 kB")
    django(server.url)
    jinja(server.url)
