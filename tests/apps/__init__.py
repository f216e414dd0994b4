"""Real Wagtail and django-oscar sites. `make apps` runs these tests, in an environment of their own."""
