"""Which local entry goes next.

New entries wait in probation, and only those read again move on to the protected segment, so one-time
keys flush only each other. A key that returns soon after it left skips probation. Hits merely count, on
the entry: they are honoured here, when room is needed.
"""

from collections import OrderedDict

from cachelayer.local.entries import Entry

_PROBATION_SHARE = 0.25


class Segments:
    def __init__(self, max_entries: int, max_bytes: int) -> None:
        self._max_entries, self._max_bytes = max_entries, max_bytes
        self._probation: OrderedDict[Entry, None] = OrderedDict()
        self._protected: OrderedDict[Entry, None] = OrderedDict()
        self._departed: OrderedDict[int, None] = OrderedDict()
        self._probation_bytes = 0
        self.entries = 0
        self.bytes = 0

    def all(self) -> list[Entry]:
        return [*self._probation, *self._protected]

    def add(self, entry: Entry) -> None:
        self.entries += 1
        self.bytes += entry.size
        if self._departed.pop(hash(entry.names[0]), True) is None:
            self._protected[entry] = None
        else:
            self._probation[entry] = None
            self._probation_bytes += entry.size

    def remove(self, entry: Entry) -> None:
        self.entries -= 1
        self.bytes -= entry.size
        if self._probation.pop(entry, True) is None:
            self._probation_bytes -= entry.size
        else:
            del self._protected[entry]
        self._departed[hash(entry.names[0])] = None
        while len(self._departed) > self.entries + 1:
            self._departed.popitem(last=False)

    def victim(self, incoming_bytes: int) -> Entry | None:
        """The entry to remove to make room for one more, or None if there is room."""
        if self.entries < self._max_entries and self.bytes + incoming_bytes <= self._max_bytes:
            return None
        # Readers don't take the lock, so they could keep marking entries for ever.
        for _ in range(self.entries):
            segment = self._segment_to_shrink()
            entry = next(iter(segment))
            if entry.hits == entry.hits_honoured:
                return entry
            entry.hits_honoured = entry.hits
            del segment[entry]
            self._protected[entry] = None
            if segment is self._probation:
                self._probation_bytes -= entry.size
        return next(iter(self._segment_to_shrink()))

    def _segment_to_shrink(self) -> OrderedDict[Entry, None]:
        return self._probation if self._probation_bytes > self.bytes * _PROBATION_SHARE else self._protected
