"""Make the cache follow Django's databases."""

from cachelayer.db.django.commit_hooks import on_commit
from cachelayer.db.django.tracker import track
from cachelayer.db.tracker import Tracker

__all__ = ["Tracker", "on_commit", "track"]
