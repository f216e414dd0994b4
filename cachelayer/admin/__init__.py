"""Tools for people who run the cache."""
