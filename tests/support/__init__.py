"""Real servers, real processes, and the means to force races."""
