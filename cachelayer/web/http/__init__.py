"""Requests and responses in any framework: the adapter's contract, HTTP's rules, and read tracking."""
