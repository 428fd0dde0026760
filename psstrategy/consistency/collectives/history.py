"""The results of completed collectives, in bounded memory.

They serve a replacement worker, which calls those collectives again, and a worker whose response
was lost. The coordinator and every worker keep a history, so that it survives the loss of either.
"""

from collections import deque

from psstrategy.consistency.collectives.call import CollectiveCall, CollectiveId, CollectiveResult

MAX_SEGMENT_BYTES = 32 << 20
# A lower bound on each result's size, which limits a segment to 1,024 results.
_MIN_RESULT_BYTES = MAX_SEGMENT_BYTES // 1024
_MAX_LOOP_RESULT_COUNT = 2


class CollectiveHistory:
    """Keeps the first results, of the script's set-up, and the last, of its current epoch.

    Each of these two segments is limited to `MAX_SEGMENT_BYTES`, but the last result is always
    kept. No replacement calls the collectives inside a loop again, so those are kept apart.
    """

    def __init__(self) -> None:
        self.has_evicted = False
        self._result_per_id: dict[CollectiveId, CollectiveResult] = {}
        self._evictable_ids: deque[CollectiveId] = deque()
        self._pinned_bytes = self._evictable_bytes = 0
        self._loop_results: deque[CollectiveResult] = deque(maxlen=_MAX_LOOP_RESULT_COUNT)

    def list_results(self) -> list[CollectiveResult]:
        return [*self._result_per_id.values(), *self._loop_results]

    def add_result(self, result: CollectiveResult) -> None:
        """Idempotent."""
        collective_id, size_bytes = result.collective_id, _get_size_bytes(result)
        if not collective_id.is_outside_loop:
            if result not in self._loop_results:
                self._loop_results.append(result)
            return
        if collective_id in self._result_per_id:
            return
        self._result_per_id[collective_id] = result
        if not self._evictable_ids and self._pinned_bytes + size_bytes <= MAX_SEGMENT_BYTES:
            self._pinned_bytes += size_bytes
            return
        self._evictable_ids.append(collective_id)
        self._evictable_bytes += size_bytes
        while self._evictable_bytes > MAX_SEGMENT_BYTES and len(self._evictable_ids) > 1:
            evicted_result = self._result_per_id.pop(self._evictable_ids.popleft())
            self._evictable_bytes -= _get_size_bytes(evicted_result)
            self.has_evicted = True

    def find_result(self, call: CollectiveCall, is_replay: bool) -> CollectiveResult | None:
        """Return the result that includes `call`, or with `is_replay` the one that has its id."""
        result = self._result_per_id.get(call.collective_id)
        if result and (is_replay or result.has_call(call)):
            return result
        # Its participants' indexes may have differed, in which case the result has the largest.
        latest_result = next(reversed(self._result_per_id.values()), None)
        candidates = filter(None, [latest_result, *self._loop_results])
        return next((result for result in candidates if result.has_call(call)), None)

    def has_later_result(self, collective_id: CollectiveId) -> bool:
        """Whether a collective that the script calls after `collective_id` has completed."""
        return any(other_id > collective_id for other_id in self._result_per_id)


def _get_size_bytes(result: CollectiveResult) -> int:
    return max(sum(map(len, result.payloads)), _MIN_RESULT_BYTES)
