"""The read flow, and the other flows that join the two tiers."""
