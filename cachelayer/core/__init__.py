"""The machinery that every strategy shares: keys, values, tiers, flights and invalidation."""

from cachelayer.core.standard_kinds import add_standard_kinds

add_standard_kinds()
