"""How a script's pushes relate to its batches in one loop.

A window is the run of batches that one push covers. It has several if the script accumulates
gradients, or skips batches.
"""

from psstrategy.consistency.partial_batches import BatchPushCounts


class PushPattern:
    """It counts the script's pushes, also those that a fault drops, and no empty pushes."""

    def __init__(self) -> None:
        self.batch_push_count = 0
        """Since the latest batch began."""
        self.held_batch_count = 0
        """The batches that began since the last push. The script may hold their gradient."""
        self.holds_stale_gradient = False
        """The loop has restarted since some of those batches, so they are yielded again."""
        self._min_push_count = self._max_push_count = 0
        self._last_window = self._max_window = 0
        self._first_windows: list[int] = []
        self._is_one_to_one = False
        """The latest window was one batch, and another such changes no statistic."""

    @property
    def has_several_pushes_per_batch(self) -> bool:
        return self._max_push_count > 1

    @property
    def is_accumulating(self) -> bool:
        return self.held_batch_count > 0 or self._last_window > 1

    @property
    def is_mid_window(self) -> bool:
        """Whether the script holds a gradient, and has so far pushed within a few more batches."""
        return 0 < self.held_batch_count < self._max_window

    @property
    def resembles_read_ahead(self) -> bool:
        """A buffer fills before the first push, and then takes one batch per push."""
        windows = self._first_windows
        return len(windows) == 2 and windows[0] > windows[1] == 1

    def get_push_counts(self, is_empty_push: bool) -> BatchPushCounts | None:
        """Return the counts after the next push, or None while no batch has had several."""
        if self._max_push_count < 2 and (is_empty_push or not self.batch_push_count):
            return None
        counts = BatchPushCounts(self.batch_push_count, self._min_push_count, self._max_push_count)
        return counts.end_batch() if is_empty_push else counts.add_push()

    def begin_batch(self) -> None:
        if self._min_push_count != 1 and (count := self.batch_push_count):
            self._min_push_count = min(self._min_push_count or count, count)
        self.batch_push_count = 0
        self.held_batch_count += 1

    def record_push(self) -> None:
        if self._is_one_to_one and self.held_batch_count == 1:
            self.batch_push_count, self.held_batch_count = 1, 0
            return
        self.batch_push_count = count = self.batch_push_count + 1
        if count > self._max_push_count:
            self._max_push_count = count
        if window := self.held_batch_count:
            self._last_window, self.held_batch_count, self.holds_stale_gradient = window, 0, False
            if window > self._max_window:
                self._max_window = window
            if len(self._first_windows) < 2:
                self._first_windows.append(window)
            self._is_one_to_one = window == 1 and len(self._first_windows) == 2

    def record_restart(self) -> None:
        self.holds_stale_gradient, self._is_one_to_one = self.held_batch_count > 0, False
