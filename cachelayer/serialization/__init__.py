"""Keys, stored values and copies."""

from cachelayer.serialization.record_keys import add_record_freezers
from cachelayer.serialization.standard_types import add_standard_types

add_standard_types()
add_record_freezers()
