"""Any object that middleware may hand to a view, as part of a key."""

import pickle
from collections.abc import Hashable
from typing import Any

from cachelayer.core.classes import class_name
from cachelayer.core.keys import UNKEYABLE, freeze

_LARGEST = 2**16


class _Small(bytearray):
    def write(self, data: bytes) -> None:
        if len(self) + len(data) > _LARGEST:
            raise OverflowError
        self.extend(data)


def portrait(value: Any) -> Hashable:
    """Equal only for objects that are alike. None if there is no telling."""
    try:
        return "data", freeze(value)
    except UNKEYABLE:
        pass
    cls = value.__class__  # A proxy gives that of its target.
    if hasattr(cls, "_sa_class_manager") and (key := value._sa_instance_state.key):
        return "row", class_name(cls), portrait(key[1:])
    if hasattr(cls, "get_id"):  # A user of Flask-Login.
        return "user", class_name(cls), portrait(value.get_id())
    if any(hasattr(cls, ending) for ending in ("close", "aclose", "dispose")):
        return ("connection",)
    try:
        pickle.dump(value, pickled := _Small())
    except Exception:
        return None
    return "object", bytes(pickled)
