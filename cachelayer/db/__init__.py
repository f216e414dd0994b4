"""Makes the cache follow a database. `django` and `sqlalchemy` are the public faces."""
