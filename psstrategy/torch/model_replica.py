"""One worker's copy of a model, synchronised with the job's tables."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from psstrategy.errors import MismatchError
from psstrategy.optim import SGD, Optimizer
from psstrategy.torch.arrays import to_float32_array
from psstrategy.torch.buffer_replicas import BufferReplicas
from psstrategy.torch.embedding import EmbeddingReplicas, TableWeight
from psstrategy.torch.model_tensors import ModelTensors
from psstrategy.torch.parameter_replica import ParameterReplica
from psstrategy.torch.wrapped_optimizers import make_row_optimizer_error
from psstrategy.worker import DenseTable, Job, SparseTable, Table
from psstrategy.worker.client.push_options import GradientClip, PushOptions
from psstrategy.worker.client.reduction import Reduction
from psstrategy.worker.session.manager import PushOutcome
from psstrategy.worker.table_handles import TypedTable


class ModelReplica:
    """Frozen parameters have tables too, so that workers agree on them and exports are complete.

    `optimizers` has the rule of each parameter in a group, or None if it is local: if its optimizer
    runs on the worker. So may `default_optimizer` be, which is for the other parameters.
    """

    def __init__(
        self,
        job: Job,
        model: torch.nn.Module,
        prefix: str,
        optimizers: Mapping[torch.Tensor, Optimizer | None],
        default_optimizer: Optimizer | None,
    ) -> None:
        self.job = job
        tensors = ModelTensors(model, prefix)
        self._parameters: dict[torch.Tensor, ParameterReplica] = {}
        for name, tensor in tensors.parameters.items():
            optimizer = optimizers.get(tensor, default_optimizer) or _make_delta_optimizer()
            self._parameters[tensor] = ParameterReplica(job, name, tensor, optimizer)
        self.name_per_parameter: dict[torch.Tensor, str] = {
            tensor: name for name, tensor in tensors.parameters.items()
        }
        self.new_parameters = {
            tensor for tensor, item in self._parameters.items() if item.table.is_new
        }
        """Those that have their own initial values, which are not from a checkpoint."""
        self._buffers = BufferReplicas(job, tensors.buffers)
        server_optimizers = {tensor: rule for tensor, rule in optimizers.items() if rule}
        self._embeddings = EmbeddingReplicas(
            job,
            model,
            tensors.embeddings,
            server_optimizers,
            default_optimizer or _make_delta_optimizer(),
        )
        self._group_tables: dict[torch.Tensor, Table] = {
            tensor: parameter.table for tensor, parameter in self._parameters.items()
        }
        """The tables that use their parameter group's optimizer, not one of their own."""
        self._group_tables.update(self._embeddings.group_tables.items())
        self._server_parameters: list[ParameterReplica] = []
        self.local_parameters: list[ParameterReplica] = []
        self._untrained_parameters = list(self._parameters.values())
        self._frozen_local_weights: list[TableWeight] = []
        self.grouped_tensors: list[torch.Tensor] = []
        self._start_training(optimizers)
        self._step_count = 0
        self._has_stepped_in_loop = False
        """Since the last refresh."""
        self._pull_values(self._parameters.values())
        self._buffers.refresh_values(keeps_writes=False)

    @property
    def tables(self) -> dict[str, Table]:
        tables: list[Table] = [parameter.table for parameter in self._parameters.values()]
        tables += self._buffers.tables
        return {table.name: table for table in (*tables, *self._embeddings.tables.values())}

    @property
    def is_check_step(self) -> bool:
        """Checks that cost a pass over the model run at steps 0, 1, 2, 4, 8 and so on."""
        return self._step_count & (self._step_count - 1) == 0

    def get_sparse_table(self, weight: TableWeight) -> SparseTable:
        if weight not in self._embeddings.tables:
            raise ValueError("this Embedding is not part of the optimizer's model")
        return self._embeddings.tables[weight]

    def prefetch_rows(self, args: tuple, kwargs: dict[str, Any]) -> None:
        """Prefetch the rows that `model(*args, **kwargs)` is predicted to look up."""
        self._embeddings.prefetch_rows(args, kwargs)

    def add_param_group(self, tensors: list[torch.Tensor], optimizer: Optimizer | None) -> None:
        """Train `tensors`, whose tables are already declared, with `optimizer`."""
        tables = [self._group_tables[tensor] for tensor in tensors if tensor in self._group_tables]
        table_optimizer = optimizer or _make_delta_optimizer()
        for table in tables:
            if table.optimizer.get_state_layout() != table_optimizer.get_state_layout():
                raise MismatchError(
                    f"table {table.name!r} stores the state of {table.optimizer!r}, which is "
                    f"incompatible with {optimizer or 'an optimizer that runs on the workers'}: "
                    "add this group before wrapping the optimizer"
                )
        for table in tables:
            table.optimizer = table_optimizer
        self._start_training(dict.fromkeys(tensors, optimizer))
        if optimizer:
            self._embeddings.start_training(tensors)

    def zero_grad(self, set_to_none: bool) -> None:
        for parameter in (*self._server_parameters, *self.local_parameters):
            if set_to_none:
                parameter.tensor.grad = None
            elif parameter.tensor.grad is not None:
                parameter.tensor.grad = parameter.tensor.grad.detach().zero_()
        self._embeddings.zero_grad()

    def check_parameters(self) -> None:
        """Before a step: raise if the script has written to a parameter that is not frozen."""
        parameters, compare_values = self._parameters.values(), self.is_check_step
        # Other steps sample one parameter. The hash keeps a periodic write from evading that.
        sampled_index = (self._step_count * 2_654_435_761 >> 16) % max(len(parameters), 1)
        for index, parameter in enumerate(parameters):
            if parameter.is_modified(compare_values) or (
                index == sampled_index and parameter.is_sample_modified()
            ):
                self._record_write(parameter)
        for weight in self._frozen_local_weights:
            if weight.has_gradient:
                name = self._embeddings.tables[weight].name
                raise make_row_optimizer_error(name, "the optimizer of its group")

    def has_modified_local_parameter(self) -> bool:
        return any(item.is_modified(compare_values=True) for item in self.local_parameters)

    def list_updated_local_parameters(self) -> list[ParameterReplica]:
        return _list_updated_parameters(self.local_parameters)

    def collect_server_gradients(self) -> dict[Table, Any]:
        """Return the gradients of the parameters and rows whose optimizers run on the servers."""
        gradients: dict[Table, Any] = {
            parameter.table: to_float32_array(gradient)
            for parameter in self._server_parameters
            if (gradient := parameter.tensor.grad) is not None
        }
        gradients.update(self._embeddings.prepare_push().items())
        return gradients

    def clip_own_gradients(self, max_norm: float) -> None:
        torch.nn.utils.clip_grad_norm_(self.grouped_tensors, max_norm)

    def push_step(
        self,
        loss: Any,
        weight: float | None,
        max_round_norm: float | None = None,
        *,
        gradients: Mapping[DenseTable, np.ndarray] | None = None,
        assigned_values: Mapping[DenseTable, np.ndarray] | None = None,
        reduction: Reduction | None = None,
    ) -> PushOutcome:
        """Push the model's gradients and changes with these, and pull what can have changed."""
        job, buffers = self.job, self._buffers
        all_gradients = self.collect_server_gradients()
        all_gradients.update((gradients or {}).items())
        written_parameters = [
            parameter
            for parameter in self._untrained_parameters
            if parameter.is_written_by_script and parameter.is_modified(compare_values=True)
        ]
        written_values = [to_float32_array(item.tensor).copy() for item in written_parameters]
        all_assigned = dict(assigned_values or {})
        all_assigned.update(
            zip([item.table for item in written_parameters], written_values, strict=True)
        )
        added_values: dict[TypedTable, np.ndarray] = {}
        buffers.prepare_push(all_gradients, all_assigned, added_values)
        clip = (
            None
            if max_round_norm is None
            else GradientClip(max_round_norm, buffers.gradient_tables)
        )
        has_options = all_assigned or added_values or clip or reduction
        options = PushOptions(all_assigned, added_values, clip, reduction) if has_options else None
        previous_step = job.step
        outcome = job.step_client.push(all_gradients, loss, weight, options)
        if outcome is PushOutcome.ABORTED:
            return outcome
        self._step_count += 1
        self._has_stepped_in_loop = job.batch is not None
        self._embeddings.finish_push()
        for parameter, values in zip(written_parameters, written_values, strict=True):
            parameter.assign_values(values)
        self._pull_values(
            _list_updated_parameters((*self._server_parameters, *self.local_parameters))
        )
        buffers.finish_push(outcome is PushOutcome.ACCEPTED, job.step != previous_step)
        return outcome

    def pull_local_parameters(self) -> None:
        self._pull_values(self.local_parameters)

    def refresh_values(self, keep_modified: bool) -> None:
        """With `keep_modified`, the script can evaluate its writes and the next step raises."""
        self._embeddings.refresh_rows(keep_modified)
        follows_loop_step, self._has_stepped_in_loop = self._has_stepped_in_loop, False
        if keep_modified and any(
            parameter.is_modified(compare_values=not self._step_count)
            for parameter in (*self._server_parameters, *self.local_parameters)
        ):
            return  # The script has loaded other weights, and the buffers belong to those.
        untrained_parameters = [
            item
            for item in self._untrained_parameters
            if not (
                keep_modified
                and item.is_modified(item.is_written_by_script or not self._step_count)
            )
        ]
        self._pull_values([*self._server_parameters, *self.local_parameters, *untrained_parameters])
        # In a loop, a changed buffer comes from a forward pass whose step was not applied.
        self._buffers.refresh_values(keeps_writes=keep_modified and not follows_loop_step)

    def _start_training(self, optimizers: Mapping[torch.Tensor, Optimizer | None]) -> None:
        for tensor, optimizer in optimizers.items():
            self.grouped_tensors.append(tensor)
            if parameter := self._parameters.get(tensor):
                (self._server_parameters if optimizer else self.local_parameters).append(parameter)
            elif isinstance(tensor, TableWeight) and tensor in self._group_tables and not optimizer:
                self._frozen_local_weights.append(tensor)
        self._untrained_parameters = [
            parameter
            for parameter in self._untrained_parameters
            if parameter.tensor not in optimizers
        ]

    def _record_write(self, parameter: ParameterReplica) -> None:
        """A frozen parameter in no group, such as a moving average, is stored like a buffer."""
        name = parameter.table.name
        if parameter not in self._untrained_parameters:
            raise ValueError(
                f"parameter {name!r} was changed outside the optimizer, but its values are stored "
                "on the servers: load or initialise weights before creating the "
                "DistributedOptimizer, or call its pull() to discard the change"
            )
        if parameter.tensor.requires_grad:
            raise ValueError(
                f"parameter {name!r} was changed outside the DistributedOptimizer, as by a second "
                "optimizer, which would use only this worker's gradient: pass all optimizers as a "
                "list. If the script computes its values itself, call requires_grad_(False) on it"
            )
        parameter.is_written_by_script = True

    def _pull_values(self, parameters: Iterable[ParameterReplica]) -> None:
        if request := {parameter.table: parameter for parameter in parameters}:
            all_values = self.job.pull(dict.fromkeys(request)).values()
            for parameter, values in zip(request.values(), all_values, strict=True):
                parameter.assign_values(values)


def _list_updated_parameters(parameters: Iterable[ParameterReplica]) -> list[ParameterReplica]:
    return [
        item for item in parameters if item.tensor.requires_grad or item.tensor.grad is not None
    ]


def _make_delta_optimizer() -> Optimizer:
    """A local parameter's table subtracts what is pushed as its gradient."""
    return SGD(lr=1)
