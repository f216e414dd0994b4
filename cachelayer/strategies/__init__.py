"""The ways to use the cache, each a thin layer over the core."""
