"""Processes use one cache while faults strike, and a checker reads what they recorded."""
