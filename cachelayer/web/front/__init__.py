"""`CacheMiddleware` for ASGI and WSGI, which stands in front of a framework as a CDN would."""
