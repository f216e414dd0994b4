"""The shared tier: the way to the server, and what follows its invalidations."""
