"""Fingerprints of what a view is given: objects, database rows and an app's configuration."""
