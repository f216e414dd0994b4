"""The tag libraries that Django finds once the app is installed."""
