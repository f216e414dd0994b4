"""Promise 9 under faults: tracked processes, an outside writer, and a checker of what they all saw."""
