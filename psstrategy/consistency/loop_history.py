"""The loops that a job has run, which a rerun of its script must repeat.

Loops are identified by their order among the script's barriers and loops. So a resumed script that
has been edited, or that acts on the empty loops that it replays, could skip or repeat samples.
"""

from collections.abc import Iterable
from typing import Any

from psstrategy.consistency.leases import LoopId, LoopSpec
from psstrategy.errors import MismatchError

_MAX_FINISHED_LOOPS = 256

NEW_JOB_ADVICE = "to start a new job from this model, use --init-from and a new --checkpoint-dir"


class LoopHistory:
    """`job_record` is that of the restored checkpoint, and `call_ids` are its `iter_epochs`."""

    def __init__(self, job_record: dict[str, Any], call_ids: Iterable[LoopId]) -> None:
        self._spec_per_finished_loop: dict[LoopId, LoopSpec] = {
            (barrier_count, loop_index): LoopSpec(*spec)
            for barrier_count, loop_index, *spec in job_record.get("finished_loops", ())
        }
        """The first loops before the latest."""
        loop_ids = list(self._spec_per_finished_loop)
        if loop_record := job_record.get("loop"):
            loop_ids.append(tuple(loop_record["position"]))
        self._function_per_restored_id = dict.fromkeys(loop_ids, "job.batches")
        self._function_per_restored_id |= dict.fromkeys(call_ids, "job.iter_epochs")
        self._unvisited_ids = set(self._function_per_restored_id)
        self._final_step: int | None = job_record.get("final_step")
        """The step at which every worker's script last ended."""
        self._is_new_launch = True
        self.change_count = 0
        """The changes that need a checkpoint."""

    def to_record(self) -> dict[str, Any]:
        finished_loops = [
            [*loop_id, spec.samples, spec.epochs, spec.shuffle, spec.seed]
            for loop_id, spec in self._spec_per_finished_loop.items()
        ]
        final_step = {} if self._final_step is None else {"final_step": self._final_step}
        return {"finished_loops": finished_loops, **final_step}

    def is_relaunch(self, global_step: int) -> bool:
        """Whether the job had finished at `global_step` before this launch."""
        return self._is_new_launch and global_step == self._final_step

    @property
    def has_unvisited_loops(self) -> bool:
        """Whether no worker has reached the restored checkpoint's position yet."""
        return bool(self._unvisited_ids)

    def get_finished_spec(self, loop_id: LoopId) -> LoopSpec | None:
        return self._spec_per_finished_loop.get(loop_id)

    def record_finished_loop(self, loop_id: LoopId, spec: LoopSpec) -> None:
        if len(self._spec_per_finished_loop) < _MAX_FINISHED_LOOPS:
            self._spec_per_finished_loop[loop_id] = spec

    def record_finish(self, global_step: int) -> None:
        self._is_new_launch = False
        if global_step != self._final_step and global_step:
            self._final_step = global_step
            self.change_count += 1

    def record_join(self, is_rejoin: bool, is_replacement: bool) -> None:
        """A worker that rejoins is in the middle of its script, and does not repeat its loops."""
        self._is_new_launch &= not (is_rejoin or is_replacement)
        if is_rejoin:
            self._function_per_restored_id, self._unvisited_ids = {}, set()

    def skip_loops(self, next_loop_id: LoopId) -> None:
        self._unvisited_ids = {
            loop_id for loop_id in self._unvisited_ids if loop_id >= next_loop_id
        }

    def visit_loop(self, loop_id: LoopId, function: str) -> None:
        """Raises `MismatchError` if the checkpoint's script made other calls up to this one."""
        finished_ids, functions = self._spec_per_finished_loop, self._function_per_restored_id
        is_forgotten = len(finished_ids) >= _MAX_FINISHED_LOOPS and loop_id > max(finished_ids)
        expected_id = min(self._unvisited_ids, default=None)
        if expected_id is None or expected_id >= loop_id:
            if loop_id in functions:
                expected_id = None if functions[loop_id] == function else loop_id
            elif is_forgotten:
                expected_id = None
        if expected_id is not None:
            raise MismatchError(
                f"the script calls {_describe_call(function, loop_id)}, but the checkpoint has "
                f"{_describe_call(functions[expected_id], expected_id)}: a resumed script must "
                f"call its barriers and loops in the same order as before; {NEW_JOB_ADVICE}"
            )
        self._unvisited_ids.discard(loop_id)


def require_equal_specs(spec: LoopSpec, expected_spec: LoopSpec, source: str) -> None:
    parameter_names = ("n", "epochs", "shuffle", "seed")
    for name, value, expected in zip(parameter_names, spec, expected_spec, strict=True):
        if value != expected:
            raise MismatchError(
                f"job.batches: {name}={value} does not match {name}={expected} of {source}"
            )


def _describe_call(function: str, loop_id: LoopId) -> str:
    barrier_count, loop_index = loop_id
    return f"{function} as loop {loop_index} after barrier {barrier_count}"
