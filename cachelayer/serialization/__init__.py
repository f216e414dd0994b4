"""Keys, stored values and copies."""

from cachelayer.serialization.standard_types import add_standard_types

add_standard_types()
