"""The optimizer that `distributed_optimizer` returns for gradients computed in NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from psstrategy.dumps import GRADIENT_SUFFIX, DumpValue, DumpWriter
from psstrategy.optim import Optimizer
from psstrategy.strategy import Strategy
from psstrategy.worker import DenseTable, Job, Rows, SparseTable


class TableOptimizer:
    """Declares tables that use `optimizer`, and updates them, after `fleet.init_worker()`."""

    def __init__(self, optimizer: Optimizer, strategy: Strategy) -> None:
        self.optimizer, self.strategy = optimizer, strategy
        self._job: Job | None = None
        self._tables: dict[str, Any] = {}

    def attach_job(self, job: Job) -> None:
        self._job, self._tables = job, {}
        self._dump_writer = DumpWriter.from_strategies([job.strategy, self.strategy], job.rank)

    def dense(self, name: str, initial: ArrayLike) -> DenseTable:
        self._tables[name] = self._get_job().dense(name, initial, self.optimizer)
        return self._tables[name]

    def sparse(self, name: str, dim: int, **options: Any) -> SparseTable:
        """The options are those of `Job.sparse`."""
        self._tables[name] = self._get_job().sparse(name, dim, self.optimizer, **options)
        return self._tables[name]

    def step(
        self,
        gradients: Mapping[Any, Any],
        loss: float | None = None,
        weight: float | None = None,
        fields: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        """`Job.push`. `fields` supplies per-sample values, by name, for `dump_fields`."""
        job = self._get_job()
        if self._dump_writer:
            self._tables.update({table.name: table for table in gradients})
            field_values = {"loss": loss, **(fields or {})}
            valid_names = [
                *field_values,
                *self._tables,
                *(name + GRADIENT_SUFFIX for name in self._tables),
            ]
            self._dump_writer.write_step(
                job.step,
                valid_names,
                lambda name: self._get_dump_values(name, gradients, field_values),
            )
        job.push(gradients, loss, weight)

    def _get_job(self) -> Job:
        if not self._job:
            raise RuntimeError("this optimizer has no job: call fleet.init_worker() first")
        return self._job

    def _get_dump_values(
        self, name: str, gradients: Mapping[Any, Any], fields: dict
    ) -> list[DumpValue]:
        if name in fields:
            return [] if fields[name] is None else [DumpValue(np.asarray(fields[name]))]
        table = self._tables[name.removesuffix(GRADIENT_SUFFIX)]
        gradient = gradients.get(table)
        if isinstance(gradient, Rows):
            values = gradient.values if name.endswith(GRADIENT_SUFFIX) else table.pull(gradient.ids)
            return [DumpValue(np.asarray(values), table.validate_ids(gradient.ids))]
        if name.endswith(GRADIENT_SUFFIX):
            return [] if gradient is None else [DumpValue(np.asarray(gradient))]
        return [DumpValue(table.pull())] if isinstance(table, DenseTable) else []
