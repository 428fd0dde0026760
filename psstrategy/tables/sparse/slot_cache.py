"""Caches the slots of recent pulls, so that a push of the same ids skips the index search."""

import numpy as np

# For fewer ids, searching the index is as fast as using the cache.
_MIN_ID_COUNT = 512
_MAX_TOTAL_ID_COUNT = 1 << 18
_MAX_ENTRY_COUNT = 16


class SlotCache:
    """The caller must `clear` it when a row is removed. A cached slot of 0 may be stale."""

    def __init__(self) -> None:
        # (id count, last id) -> (the bytes of all ids, their slots)
        self._entries: dict[tuple[int, int], tuple[bytes, np.ndarray]] = {}

    def record_slots(self, ids: np.ndarray, slots: np.ndarray) -> None:
        if _MIN_ID_COUNT <= len(ids) <= _MAX_TOTAL_ID_COUNT:
            total_id_count = len(ids) + sum(id_count for id_count, _ in self._entries)
            if total_id_count > _MAX_TOTAL_ID_COUNT or len(self._entries) >= _MAX_ENTRY_COUNT:
                self.clear()
            self._entries[len(ids), ids.item(-1)] = ids.tobytes(), slots

    def pop_slots(self, ids: np.ndarray) -> np.ndarray | None:
        if not (len(ids) and (entry := self._entries.pop((len(ids), ids.item(-1)), None))):
            return None
        id_bytes, slots = entry
        return slots if id_bytes == ids.tobytes() else None

    def clear(self) -> None:
        self._entries = {}
