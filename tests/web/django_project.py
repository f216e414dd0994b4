"""Django's settings for the tests, and the URLs that they fill in."""

import atexit
import os
import shutil
import tempfile
from pathlib import Path

import django
from django.conf import settings

urlpatterns, hooks = [], []


def note_who(get_response):
    def middleware(request):
        request.who = request.META.get("HTTP_X_REAL_IP")
        for hook in hooks:
            request.who = hook(request)
        return get_response(request)

    return middleware


def configure(database=None):
    """Once in a process. Tests of other folders may have been first."""
    if settings.configured:
        return
    if database is None:
        folder, owner = tempfile.mkdtemp(prefix="django"), os.getpid()
        atexit.register(lambda: os.getpid() == owner and shutil.rmtree(folder))  # Not in a forked child.
        database = Path(folder, "db.sqlite3")
    settings.configure(
        SECRET_KEY="a secret for the tests",
        ALLOWED_HOSTS=["*"],
        ROOT_URLCONF=__name__,
        DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": database}},
        INSTALLED_APPS=[
            *(f"django.contrib.{app}" for app in ("auth", "contenttypes", "sessions", "messages")),
            "tests.db.library",
        ],
        MIDDLEWARE=[
            "django.contrib.sessions.middleware.SessionMiddleware",
            "django.middleware.locale.LocaleMiddleware",
            "django.middleware.csrf.CsrfViewMiddleware",
            "django.contrib.auth.middleware.AuthenticationMiddleware",
            "django.contrib.messages.middleware.MessageMiddleware",
            "django.middleware.clickjacking.XFrameOptionsMiddleware",
            f"{__name__}.note_who",
        ],
        REST_FRAMEWORK={"DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.JSONRenderer"]},
        SESSION_ENGINE="django.contrib.sessions.backends.signed_cookies",
        PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"],
        TEMPLATES=[
            {
                "BACKEND": "django.template.backends.django.DjangoTemplates",
                "OPTIONS": {
                    "context_processors": [
                        "django.contrib.auth.context_processors.auth",
                        "django.contrib.messages.context_processors.messages",
                    ]
                },
            }
        ],
    )
    django.setup()
