"""Invalidation that follows a database's transactions, with one module for each ORM."""
