"""The app, after gevent's patch. Its threads are then greenlets, which a fork copies."""

from gevent import monkey

monkey.patch_all()

from tests.deployments.app import wsgi  # noqa: E402, F401
