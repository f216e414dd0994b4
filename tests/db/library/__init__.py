"""A Django app. Its tables are made in plain SQL, by the tests that use them."""
