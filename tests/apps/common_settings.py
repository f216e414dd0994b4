"""The settings that both sites have. The tests give the servers' addresses in the environment."""

import os

SECRET_KEY = "only for tests"
ALLOWED_HOSTS = ["127.0.0.1"]
STATIC_URL = "/static/"
MEDIA_URL = "/media/"
MEDIA_ROOT = os.environ["SITE_MEDIA"]
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
EMAIL_BACKEND = "django.core.mail.backends.dummy.EmailBackend"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]  # The real one is slow on purpose.

DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.postgresql",
        "HOST": "127.0.0.1",
        "PORT": os.environ["SITE_POSTGRES_PORT"],
        "USER": "postgres",
        "NAME": os.environ["SITE_DATABASE"],
        "CONN_MAX_AGE": 600,
    }
}
CACHES = {"default": {"BACKEND": "cachelayer.web.django.DjangoCache", "LOCATION": os.environ["SITE_CACHE"]}}

# Without DEBUG, Django prints nothing about a request that failed.
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "handlers": {"stderr": {"class": "logging.StreamHandler"}},
    "root": {"handlers": ["stderr"], "level": "WARNING"},
}
