"""The fingerprint of the app's code and templates."""
