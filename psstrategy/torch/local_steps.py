"""A step of a model that has optimizers which run on the worker.

In sync, every worker steps on the round's mean gradient, and the leader's push assigns the result
and the optimizer state. In the other modes, a worker steps on its own gradient with its own state,
and pushes the change of the parameters.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from psstrategy.consistency.mode_policy import get_mode_policy
from psstrategy.errors import JobError
from psstrategy.tables import all_finite
from psstrategy.torch.arrays import to_float32_array
from psstrategy.torch.local_optimizer import LocalOptimizer
from psstrategy.torch.model_replica import ModelReplica
from psstrategy.worker import DenseTable
from psstrategy.worker.client.packer import make_non_finite_error
from psstrategy.worker.client.reduction import Reduction
from psstrategy.worker.session.manager import PushOutcome
from psstrategy.worker.validation import to_float

# A round is repeated only when the job's workers change during it.
_MAX_ATTEMPT_COUNT = 100


class StepArguments(NamedTuple):
    """`closure` has been called once, and `loss` is then its result."""

    loss: Any
    weight: float | None
    closure: Callable[[], Any] | None
    max_grad_norm: float | None


class _InvalidReductionError(Exception):
    """Unwinds an optimizer's step from inside its closure."""


class LocalStepRunner(ABC):
    def __init__(self, replica: ModelReplica, optimizers: list[LocalOptimizer]) -> None:
        self._replica, self._optimizers = replica, optimizers

    @abstractmethod
    def run_step(self, arguments: StepArguments) -> None: ...

    @abstractmethod
    def refresh_state(self) -> None:
        """Call when the tables may have changed, before the parameters are pulled."""

    def invalidate_state(self) -> None:
        for optimizer in self._optimizers:
            optimizer.invalidate_state()

    @abstractmethod
    def _prepare_gradients(self, arguments: StepArguments, loss: Any) -> Any:
        """Give the parameters the gradients to step on, and return the matching loss."""

    def _step_optimizers(self, arguments: StepArguments, first_loss: Any) -> None:
        unused_losses = [first_loss]

        def evaluate_model() -> Any:
            if unused_losses and not self._replica.has_modified_local_parameter():
                return unused_losses.pop()
            unused_losses.clear()
            assert arguments.closure is not None
            with torch.enable_grad():
                loss = arguments.closure()
            return self._prepare_gradients(arguments, loss)

        for optimizer in self._optimizers:
            takes_closure = optimizer.requires_closure or len(self._optimizers) == 1
            optimizer.run_step(evaluate_model if arguments.closure and takes_closure else None)

    def _encode_states(self, reuses_buffers: bool) -> dict[DenseTable, np.ndarray]:
        return {
            table: values
            for optimizer in self._optimizers
            for table, values in optimizer.encode_state(reuses_buffers).items()
        }


class SyncStepRunner(LocalStepRunner):
    def __init__(self, replica: ModelReplica, optimizers: list[LocalOptimizer]) -> None:
        super().__init__(replica, optimizers)
        self._expected_step: int | None = None
        """The job's step if no round has been applied since this worker's latest one."""
        self._reduction, self._reduction_count = Reduction(), 0
        self._has_stepped = False
        self._sparse_tensors: set[torch.Tensor] = set()

    def run_step(self, arguments: StepArguments) -> None:
        parameters = self._replica.local_parameters
        own_gradients = [parameter.tensor.grad for parameter in parameters]
        for _ in range(_MAX_ATTEMPT_COUNT):
            outcome, self._has_stepped = None, False
            try:
                outcome = self._attempt_step(arguments)
            finally:
                if outcome is not PushOutcome.ACCEPTED and self._has_stepped:
                    self.invalidate_state()
                    self._expected_step = None
                if outcome in (None, PushOutcome.ABORTED):
                    for parameter, gradient in zip(parameters, own_gradients, strict=True):
                        parameter.revert_values()
                        parameter.tensor.grad = gradient
            if outcome is not PushOutcome.ABORTED:
                return
        raise JobError(
            f"a round was aborted {_MAX_ATTEMPT_COUNT} times: all workers must step the same "
            "optimizer in each round, and call its closure equally often"
        )

    def invalidate_state(self) -> None:
        super().invalidate_state()
        self._expected_step = None

    def refresh_state(self) -> None:
        self._expected_step = None
        for optimizer in self._optimizers:
            optimizer.load_newer_state()

    def _attempt_step(self, arguments: StepArguments) -> PushOutcome:
        replica, assigned_values = self._replica, {}
        self._reduction_count = 0
        try:
            loss = self._prepare_gradients(arguments, arguments.loss)
            self._has_stepped = True
            self._step_optimizers(arguments, loss)
        except _InvalidReductionError:
            self._reduction = Reduction()  # Its push aborts the round for the other workers too.
        reduction = self._reduction
        if reduction.is_leader:
            assigned_values = {
                parameter.table: to_float32_array(parameter.tensor)
                for parameter in replica.list_updated_local_parameters()
            } | self._encode_states(reuses_buffers=True)
        outcome = replica.push_step(
            arguments.loss,
            arguments.weight,
            arguments.max_grad_norm,
            assigned_values=assigned_values,
            reduction=reduction,
        )
        if outcome is PushOutcome.ACCEPTED:
            self._expected_step = reduction.worker_step + 1
            for optimizer in self._optimizers:
                optimizer.record_stored_state()
        return outcome

    def _prepare_gradients(self, arguments: StepArguments, loss: Any) -> Any:
        replica, max_norm = self._replica, arguments.max_grad_norm
        parameters = [
            parameter
            for parameter in replica.local_parameters
            if parameter.tensor.requires_grad or parameter.tensor.grad is not None
        ]
        gradients: dict[Any, Any] = {} if max_norm is None else replica.collect_server_gradients()
        for parameter in parameters:
            if (gradient := parameter.tensor.grad) is not None:
                gradients[parameter.table] = to_float32_array(gradient)
                if gradient.is_sparse:
                    self._sparse_tensors.add(parameter.tensor)
        has_loss = arguments.closure is not None and loss is not None
        reduction = replica.job.step_client.reduce_gradients(
            gradients,
            tuple(parameter.table for parameter in parameters),
            loss=to_float("the closure's loss", loss) if has_loss else math.nan,
            weight=arguments.weight,
            index=self._reduction_count,
            computes_norm=max_norm is not None,
        )
        is_first = not self._reduction_count
        if not reduction.is_valid or not (
            is_first or reduction.incarnations == self._reduction.incarnations
        ):
            raise _InvalidReductionError
        if is_first and reduction.worker_step != self._expected_step:
            self._catch_up()
        scale = 1.0 if max_norm is None else reduction.compute_clip_scale(max_norm)
        for parameter in parameters:
            if (mean := reduction.mean_per_table.get(parameter.table)) is not None:
                if scale < 1:
                    mean *= scale
                self._assign_gradient(parameter.tensor, torch.from_numpy(mean))
        self._reduction = reduction._replace(mean_per_table={})
        self._reduction_count += 1
        return torch.tensor(reduction.loss) if has_loss else loss

    def _catch_up(self) -> None:
        """No round is applied while this worker is in a reduction, so the tables are consistent."""
        # A list, so that every optimizer loads.
        if any([optimizer.load_newer_state() for optimizer in self._optimizers]):  # noqa: C419
            self._replica.pull_local_parameters()

    def _assign_gradient(self, tensor: torch.Tensor, mean: torch.Tensor) -> None:
        if tensor in self._sparse_tensors:
            tensor.grad = mean.to(tensor).to_sparse(1)
        elif tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous():
            tensor.grad = mean
        else:
            tensor.grad = torch.empty_like(tensor).copy_(mean)


class DeltaStepRunner(LocalStepRunner):
    """Rank 0 stores its state, from which every worker starts after a join or a resume."""

    def run_step(self, arguments: StepArguments) -> None:
        replica, job = self._replica, self._replica.job
        self.refresh_state()
        try:
            self._step_optimizers(arguments, self._prepare_gradients(arguments, arguments.loss))
            changes = {
                parameter.table: parameter.compute_negated_change()
                for parameter in replica.list_updated_local_parameters()
            }
            stores_state = job.rank == 0
            states = self._encode_states(reuses_buffers=False) if stores_state else {}
            replica.push_step(
                arguments.loss, arguments.weight, gradients=changes, assigned_values=states
            )
        except BaseException:
            for parameter in replica.local_parameters:
                parameter.revert_values()
            raise
        if stores_state:
            for optimizer in self._optimizers:
                optimizer.record_stored_state()

    def refresh_state(self) -> None:
        for optimizer in self._optimizers:
            optimizer.reload_if_stale()

    def _prepare_gradients(self, arguments: StepArguments, loss: Any) -> Any:
        if arguments.max_grad_norm is not None:
            self._replica.clip_own_gradients(arguments.max_grad_norm)
        for parameter in self._replica.local_parameters:
            gradient = parameter.tensor.grad
            if gradient is not None and not all_finite(to_float32_array(gradient)):
                raise make_non_finite_error(parameter.table)
        return loss


def make_step_runner(replica: ModelReplica, optimizers: list[LocalOptimizer]) -> LocalStepRunner:
    settings = replica.job.strategy.resolve()
    policy = get_mode_policy(settings.mode)
    if settings.enable_dc_asgd and policy.applies_stale_gradients:
        raise ValueError(
            f"enable_dc_asgd corrects gradients, but {type(optimizers[0].optimizer).__name__} runs "
            "on the workers, which push changes: disable it, or use SGD, Adagrad, Adam or AdamW"
        )
    return (SyncStepRunner if policy.uses_rounds else DeltaStepRunner)(replica, optimizers)
