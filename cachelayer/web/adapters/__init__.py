"""One request adapter for each framework. A framework's private API is used in its `*_internals.py`."""
