"""Limits the checkpoints at the start and end of loops.

A worker cannot return to a loop that it has left, so a rollback needs a checkpoint from after that
loop. If that was skipped, the launcher restarts every process instead, and the job resumes.
"""

import time

from psstrategy import checkpoint
from psstrategy.errors import CheckpointError
from psstrategy.server.coordinator.generation import Generation

_MIN_INTERVAL_SECONDS = 5.0
_MAX_TIME_SHARE = 0.02


class CheckpointThrottle:
    """Unless `is_enabled`, it skips no checkpoint."""

    def __init__(self, is_enabled: bool) -> None:
        self._is_enabled = is_enabled
        self._next_save_time = 0.0
        self._skipped_generation_id = self._skipped_step = 0

    def get_required_step(self, generation: Generation) -> int:
        """The step of the latest skipped checkpoint, or 0."""
        return self._skipped_step if generation.id == self._skipped_generation_id else 0

    async def save_or_skip(self, generation: Generation) -> None:
        """Call when a cut has released a worker that needs a checkpoint."""
        global_step, start_time = generation.progress.counters.global_step, time.monotonic()
        if not self._is_enabled:
            await generation.checkpoints.save_checkpoint(only_for_pushes=True)
        elif start_time < self._next_save_time or not await self._try_save(generation, start_time):
            self._skipped_generation_id, self._skipped_step = generation.id, global_step

    async def _try_save(self, generation: Generation, start_time: float) -> bool:
        checkpoints, is_saved = generation.checkpoints, True
        previous_manifest = checkpoints.latest_manifest
        try:
            await checkpoints.save_checkpoint(only_for_pushes=True)
        except checkpoint.NonFiniteCheckpointError:
            raise
        except CheckpointError:  # It is recorded as an event, and a later one may succeed.
            is_saved = False
        if not is_saved or checkpoints.latest_manifest is not previous_manifest:
            end_time = time.monotonic()
            interval_seconds = max(_MIN_INTERVAL_SECONDS, (end_time - start_time) / _MAX_TIME_SHARE)
            self._next_save_time = max(self._next_save_time, end_time + interval_seconds)
        return is_saved
