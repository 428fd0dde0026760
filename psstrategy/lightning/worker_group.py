"""Lightning's collectives on a job. Unlike the job's own, they require every worker."""

import contextlib
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torchmetrics import Metric

from psstrategy.errors import JobError
from psstrategy.worker import Job

_REDUCTION_PER_NAME: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "sum": lambda values: values.sum(0),
    "mean": lambda values: (values if values.is_floating_point() else values.float()).mean(0),
    "min": lambda values: values.amin(0),
    "max": lambda values: values.amax(0),
    "product": lambda values: values.prod(0),
}


class WorkerGroup:
    def __init__(self, job: Job, worker_count: int) -> None:
        self._job, self._worker_count = job, worker_count

    def gather_values(self, value: Any) -> list[Any]:
        """Return each worker's array or tensor, in rank order."""
        if self._worker_count == 1:
            return [value]
        values = self._job.all_gather(value)
        if len(values) != self._worker_count:
            raise JobError(
                f"{len(values)} workers have reached this point of Lightning's loop, not "
                f"{self._worker_count}. A worker was lost or has left, or only some ranks called a "
                "collective: run the job again, with Trainer.fit(ckpt_path=...) to resume it"
            )
        return values

    def reduce_tensor(self, tensor: torch.Tensor, operation: Any) -> torch.Tensor:
        """`operation` is a name or a `torch.distributed.ReduceOp`. None means the sum."""
        name = str(getattr(operation, "name", operation or "sum")).lower().replace("avg", "mean")
        if name not in _REDUCTION_PER_NAME:
            raise ValueError(
                f"reduce_op must be one of {list(_REDUCTION_PER_NAME)}, not {operation!r}"
            )
        return _REDUCTION_PER_NAME[name](torch.stack(self.gather_values(tensor)))

    def broadcast_object(self, value: Any, source_rank: int) -> Any:
        if self._worker_count == 1:
            return value
        data = pickle.dumps(value) if self._job.rank == source_rank else b""
        return pickle.loads(self.gather_values(np.frombuffer(data, np.uint8))[source_rank].data)

    @contextlib.contextmanager
    def synchronize_metrics(
        self, module: torch.nn.Module, is_data_sharded: Callable[[], bool]
    ) -> Iterator[None]:
        """TorchMetrics would otherwise look for a `torch.distributed` process group."""
        metrics = [child for child in module.modules() if isinstance(child, Metric)]
        originals = [(metric.dist_sync_fn, metric.distributed_available_fn) for metric in metrics]
        for metric in metrics:
            metric.dist_sync_fn = lambda tensor, group=None: self.gather_values(tensor)
            metric.distributed_available_fn = lambda: is_data_sharded()
        try:
            yield
        finally:
            for metric, functions in zip(metrics, originals, strict=True):
                metric.dist_sync_fn, metric.distributed_available_fn = functions
