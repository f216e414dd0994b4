"""Rate limits, load shedding and the waiting room, for requests in any framework."""
