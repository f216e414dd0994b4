"""The app, for Celery."""

import os

from celery import Celery

from tests.deployments import app

celery = Celery(broker=os.environ["APP_BROKER"])
celery.task(name="take_part")(app.take_part)
