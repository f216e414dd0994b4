"""The policy behind `cached_view`. Start at `view.py`."""
