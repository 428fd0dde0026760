"""The embeddings of one wrapped model, attached to the job's sparse tables."""

import itertools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from psstrategy.optim import Optimizer
from psstrategy.torch.embedding.feature_batch import FeatureBatch, is_keyed_jagged
from psstrategy.torch.embedding.lookup_batcher import SpeculativeLookupBatcher
from psstrategy.torch.embedding.row_view import RowView
from psstrategy.torch.embedding.table_collections import TableCollection
from psstrategy.torch.embedding.table_module import TableModule
from psstrategy.torch.embedding.table_replica import TableReplica
from psstrategy.torch.embedding.table_tensor import TableTensor
from psstrategy.torch.embedding.weight import TableWeight
from psstrategy.worker import DeferredRows, Job, Rows, SparseTable


class EmbeddingReplicas:
    """A step calls `prepare_push`, `Job.push` and `finish_push`.

    `optimizers` has the rule of each parameter that is in a parameter group. An embedding is
    trained if it is among those or has an optimizer of its own.
    """

    def __init__(
        self,
        job: Job,
        model: torch.nn.Module,
        embeddings: Mapping[str, TableModule],
        optimizers: Mapping[torch.Tensor, Optimizer],
        default_optimizer: Optimizer,
    ) -> None:
        _reject_shared_memory(model)
        owned_weights = {module.weight for module in embeddings.values()}
        if any(isinstance(key, TableWeight) and key not in owned_weights for key in optimizers):
            raise ValueError("the optimizer has the weight of an Embedding that is not in model")
        self._job, self._lookup_batcher = job, SpeculativeLookupBatcher(job)
        self._replicas: list[TableReplica] = []
        self.tables: dict[TableWeight, SparseTable] = {}
        self.group_tables: dict[TableWeight, SparseTable] = {}
        """The tables that use their parameter group's optimizer, not one of their own."""
        for name, module in embeddings.items():
            weight, make_reader = module.weight, self._lookup_batcher.make_row_reader
            optimizer = module.optimizer or optimizers.get(weight, default_optimizer)
            self._replicas.append(
                replica := TableReplica(job, name, module, optimizer, make_reader)
            )
            self.tables[weight] = replica.table
            if not module.optimizer:
                self.group_tables[weight] = replica.table
        self._untrained_weights = set(self.group_tables).difference(optimizers)
        self._collections = [m for m in model.modules() if isinstance(m, TableCollection)]
        self._first_step = job.step
        self._has_pushed = self._has_writes_before_loop = False
        self._step_after_batch: float = 0
        """`Job.step` after a loop's latest push, or infinity if that batch was stale."""
        if self.tables:
            model.register_forward_pre_hook(self._lookup_batcher, with_kwargs=True)

    def start_training(self, tensors: Iterable[torch.Tensor]) -> None:
        """Train the embeddings among `tensors`, which were added to a parameter group."""
        self._untrained_weights.difference_update(tensors)

    def prefetch_rows(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Prefetch the rows that `model(*args, **kwargs)` is predicted to look up."""
        if ids_per_table := self._predict_collection_ids((args, kwargs)):
            self._job.prefetch(ids_per_table)
        self._lookup_batcher.prefetch_rows(args, kwargs)

    def zero_grad(self) -> None:
        """Clear the gradients of the trained embeddings."""
        for weight in self.tables:
            if weight not in self._untrained_weights:
                weight.accumulator.clear()

    def prepare_push(self) -> dict[SparseTable, Rows | DeferredRows]:
        """Commit staged writes, and return the gradients of the trained embeddings."""
        gradients, written_replicas = {}, []
        for replica in self._replicas:
            weight = replica.weight
            if weight.table.has_staged_writes:
                written_replicas.append(replica)
            if weight not in self._untrained_weights and (rows := replica.get_gradient()):
                gradients[replica.table] = rows
        if written_replicas:
            self._commit_writes(written_replicas)
        return gradients

    def finish_push(self) -> None:
        job, self._has_pushed = self._job, True
        if job.batch is not None:
            self._step_after_batch = math.inf if job.is_batch_stale else job.step
        for weight in self.tables:
            weight.table.version += 1
            if weight.is_grouped_implicitly:  # The script does not know that it is in a group.
                weight.accumulator.clear()
        for weight in self._untrained_weights:  # No optimizer clears these, so they would grow.
            weight.accumulator.discard()
        self._lookup_batcher.start_pass()

    def refresh_rows(self, keep_modified: bool) -> None:
        """Call when the tables may have changed other than by this worker's push."""
        job, tables = self._job, [weight.table for weight in self.tables]
        is_rolled_back = job.step < self._step_after_batch  # The batch's writes will be repeated.
        for table in tables:
            table.version += 1
            if is_rolled_back or not keep_modified:
                table.discard_staged_writes()
        if job.batch is None:
            self._step_after_batch = 0
            self._has_writes_before_loop = any(table.has_staged_writes for table in tables)
        self._lookup_batcher.start_pass()

    def _predict_collection_ids(self, inputs: Any) -> dict[SparseTable, np.ndarray]:
        """Assume that a collection gets the first input that has all its features."""
        if not self._collections:
            return {}
        batches = [
            FeatureBatch(value)
            for value in tree_leaves(inputs, is_keyed_jagged)
            if is_keyed_jagged(value)
        ]
        return {
            self.tables[module.weight]: ids
            for collection in self._collections
            for batch in itertools.islice(filter(collection.accepts_batch, batches), 1)
            for module, ids in collection.list_table_ids(batch)
        }

    def _commit_writes(self, replicas: list[TableReplica]) -> None:
        changes = [(replica, *replica.find_changed_rows()) for replica in replicas]
        # A rollback repeats the code between two steps, but not the code before the loop.
        durable = self._has_writes_before_loop or not self._has_pushed
        for replica, ids, values in changes:
            if len(ids):
                if reason := self._describe_write_conflict():
                    raise replica.make_write_error(reason)
                replica.table.assign_rows(
                    ids, values, keep_optimizer_state=True, durable=durable, skip_on_replay=False
                )
            replica.weight.table.discard_staged_writes()
        self._has_writes_before_loop = False

    def _describe_write_conflict(self) -> str | None:
        """Return why a write could overwrite training that the script does not know of."""
        job = self._job
        if job.num_workers > 1:
            return "other workers train the same rows"
        is_set_up = not self._has_pushed and (job.batch is None or self._has_writes_before_loop)
        if is_set_up and self._first_step:
            return f"the job resumed at step {self._first_step}"
        return None


def _reject_shared_memory(model: torch.nn.Module) -> None:
    """Assigning a tensor to a weight copies it, where PyTorch would tie the two."""
    name_per_storage: dict[int, str] = {}
    table_names = set()
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if isinstance(tensor, TableWeight):
            table_names.add(name)
            storage = tensor.assigned_storage and tensor.assigned_storage()
        elif isinstance(tensor, TableTensor | RowView):
            raise TypeError(
                f"{name!r} aliases or copies an Embedding's weight, but is not part of an "
                "Embedding: tie weights with `second.weight = first.weight`, and keep an average "
                "outside the model, as torch.optim.swa_utils.AveragedModel does"
            )
        else:
            storage = tensor.untyped_storage() if tensor.layout == torch.strided else None
        first_name = name if storage is None else name_per_storage.setdefault(id(storage), name)
        if first_name != name and {first_name, name} & table_names:
            raise ValueError(
                f"{name!r} and {first_name!r} were given the same tensor, but an Embedding copies "
                "it: tie them with `other.weight = embedding.weight`, or assign a clone()"
            )
