"""Sync and async callers, and the life of a process: forks, green threads and exit."""
