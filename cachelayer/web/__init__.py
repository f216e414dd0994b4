"""Caching whole views. One policy, starting at `view.py`, and an adapter module for each framework."""

from cachelayer.web.robots import robots_txt

__all__ = ["robots_txt"]
