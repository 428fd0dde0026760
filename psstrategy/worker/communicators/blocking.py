"""Sync and half-async: a push returns once it is applied, with the new dense values."""

from psstrategy.consistency.push_metadata import TrackedSnapshot, collapse_steps
from psstrategy.strategy import Settings
from psstrategy.tables import UniqueIds
from psstrategy.tables.gradient import Allocator, Gradient
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.worker.client.clipping import clip_push
from psstrategy.worker.client.packer import GradientPacker
from psstrategy.worker.client.pull import PullResult, SparseLookups
from psstrategy.worker.client.push import PreparedPush, merge_pushes
from psstrategy.worker.client.reduction import Reduction, RoundAbortedError
from psstrategy.worker.client.shard_client import PendingPull, ShardClient
from psstrategy.worker.communicators.base import Communicator, PushResult, StepTransform
from psstrategy.worker.communicators.dense_cache import DenseCache
from psstrategy.worker.table_handles import DenseTable, SparseTable


class BlockingCommunicator(Communicator):
    """A step is the weighted mean of `accumulation_steps` pushes."""

    def __init__(
        self,
        client: ShardClient,
        packer: GradientPacker,
        dense_cache: DenseCache,
        settings: Settings,
        allocate: Allocator,
    ) -> None:
        super().__init__(client, packer, dense_cache, settings)
        self._allocate = allocate
        self._accumulation_steps = settings.accumulation_steps
        self._transform: StepTransform | None = None
        self._accumulated_push: PreparedPush | None = None
        self._accumulated_count = 0
        self._upcoming_lookups: dict[SparseTable, UniqueIds] = {}

    @property
    def is_mid_step(self) -> bool:
        return self._accumulated_push is not None

    @property
    def accumulated_snapshot(self) -> TrackedSnapshot | None:
        return self._accumulated_push.metadata.tracked_snapshot if self._accumulated_push else None

    def configure_steps(self, accumulation_steps: int, transform: StepTransform | None) -> None:
        self._accumulation_steps, self._transform = accumulation_steps, transform

    def prefetch_rows(self, lookups: SparseLookups) -> None:
        # Rows pulled now would miss this worker's next push, so they come with its response.
        self._upcoming_lookups.update(lookups)

    def push(self, push: PreparedPush) -> PushResult:
        if self._transform:
            self._transform.observe_push(push)
        if self._accumulated_push is not None:
            push = self._average_pushes(self._accumulated_push, push)
        completes_step = self._accumulated_count + 1 >= self._accumulation_steps
        if completes_step:
            self._send_step(push)
        else:
            self._accumulated_push, self._accumulated_count = push, self._accumulated_count + 1
        return PushResult(completes_step, self._client.worker_step)

    def reduce(
        self,
        shard_gradients: list[Gradient],
        weight: float,
        message: pb.ReductionRequest,
        mean_tables: tuple[DenseTable, ...],
    ) -> Reduction:
        if self._accumulation_steps > 1 or self._transform:
            raise ValueError(
                "in sync, an optimizer that runs on the workers needs one push per step at an "
                "unscaled learning rate, but CPU_NUM is above 1 or the loop has max_batch_size: "
                "accumulate gradients in the script, or use SGD, Adagrad, Adam or AdamW"
            )
        return self._client.reduce(shard_gradients, weight, message, mean_tables)

    def flush(self) -> None:
        if self._accumulated_push is not None:
            self._send_step(self._accumulated_push)
        self.invalidate_values()

    def close(self) -> None:
        self._accumulated_push = None
        super().close()

    def _send_step(self, step: PreparedPush) -> None:
        requested_tables = self._dense_cache.pop_requested_tables()
        dense_tables = requested_tables if self._settings.fuse_small_tensors else ()
        lookups, self._upcoming_lookups = self._upcoming_lookups, {}
        self._is_training, self._prefetch_per_table = False, {}
        if self._transform:
            step = self._transform.transform_step(step)
        result = self._push_until_applied(step, dense_tables, lookups)
        self._accumulated_push, self._accumulated_count, self._is_training = None, 0, True
        if dense_tables:
            self._dense_cache.store_single_use(result)
        if lookups:
            self._prefetch_per_table = dict.fromkeys(lookups, PendingPull(result, {}))

    def _push_until_applied(
        self, step: PreparedPush, dense_tables: tuple[DenseTable, ...], lookups: SparseLookups
    ) -> PullResult:
        """Raises `RoundAbortedError` if `step` was computed from the caller's own reduction."""
        while True:
            try:
                push = clip_push(step, self._client) if step.options else step
                return self._client.push(push, dense_tables, lookups)
            except RoundAbortedError:
                if step.options and step.options.reduction:
                    raise

    def _average_pushes(self, first: PreparedPush, second: PreparedPush) -> PreparedPush:
        total_weight = first.weight + second.weight
        scales = [push.weight / total_weight if total_weight else 0.5 for push in (first, second)]
        mean = merge_pushes([first, second], scales, self._allocate)
        return mean._replace(metadata=collapse_steps(mean.metadata, scales))
