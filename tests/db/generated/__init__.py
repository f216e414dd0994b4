"""Random reads and writes on a schema with awkward keys, for test_property.py."""
