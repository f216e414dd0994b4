"""Tools for people who run the cache: the command line, the admin page and the metrics."""
