"""A torch optimizer that trains a model in a job."""

import functools
from collections import ChainMap, Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from psstrategy import optim
from psstrategy.consistency.mode_policy import get_mode_policy
from psstrategy.dumps import DumpWriter
from psstrategy.strategy import Strategy
from psstrategy.torch.arrays import copy_ids
from psstrategy.torch.clipping_detector import ClippingDetector
from psstrategy.torch.dumps import ModelDumper
from psstrategy.torch.embedding import (
    TableModule,
    group_self_optimized_weights,
    ungroup_self_optimized_weights,
)
from psstrategy.torch.local_optimizer import LocalOptimizer
from psstrategy.torch.local_steps import LocalStepRunner, StepArguments, make_step_runner
from psstrategy.torch.model_replica import ModelReplica
from psstrategy.torch.param_groups import ParamGroupAdapter
from psstrategy.torch.phase_marker import PhaseMarker
from psstrategy.torch.scheduler_tracker import SchedulerTracker
from psstrategy.torch.wrapped_optimizers import WrappedOptimizers
from psstrategy.validation import validate_number
from psstrategy.worker import Job, Table

Scheduler = TypeVar("Scheduler")


class DistributedOptimizer(torch.optim.Optimizer):
    """Trains `model` in `job` with any torch optimizer, or a list of them.

    The servers run SGD, Adagrad, Adam and AdamW, and the workers run all others. An optimizer from
    `psstrategy.optim` may be passed instead, for the whole model. The parameter groups are shared,
    so a scheduler may be attached to this optimizer or a wrapped one; it is saved and restored
    with the job. Tables are named as in `model.named_parameters(prefix)`.

    `max_grad_norm` clips the L2 norm of the gradient, rows included: in sync, that of the round's
    mean. There `step` raises after `clip_grad_norm_`, unless `allow_per_worker_clipping`.
    """

    allow_per_worker_clipping = False
    _max_grad_norm: float | None = None

    def __init__(
        self,
        torch_optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | optim.Optimizer,
        model: torch.nn.Module,
        job: Job,
        max_grad_norm: float | None = None,
        *,
        prefix: str = "",
        allow_per_worker_clipping: bool = False,
    ) -> None:
        if not isinstance(job, Job):
            raise TypeError(f"job must come from psstrategy.connect(), not {type(job).__name__}")
        self.max_grad_norm = max_grad_norm
        self.allow_per_worker_clipping = allow_per_worker_clipping
        self._wrap_optimizer(torch_optimizer, model, prefix)
        self._join_job(job, job.strategy)

    @property
    def max_grad_norm(self) -> float | None:
        return self._max_grad_norm

    @max_grad_norm.setter
    def max_grad_norm(self, value: float | None) -> None:
        if value is not None and not (value := validate_number("max_grad_norm", value)):
            raise ValueError("max_grad_norm must be above 0, or None for no clipping")
        self._max_grad_norm = value

    @property
    def tables(self) -> dict[str, Table]:
        """The model's tables by name, as `Job.dense` and `Job.sparse` return them."""
        return self._get_replica().tables

    def zero_grad(self, set_to_none: bool = True) -> None:
        self._register_new_groups()
        self._scheduler_tracker.apply_loaded_state()
        if self._replica:
            self._replica.zero_grad(set_to_none)

    def step(  # type: ignore[override]
        self,
        loss: Any = None,
        *,
        weight: float | None = None,
        closure: Callable[[], Any] | None = None,
    ) -> Any:
        """Push the gradients as one update, and pull the servers' weights.

        `loss` and `weight` are those of `Job.push`. A callable `loss` is treated as `closure`.
        """
        needs_hooks = (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _global_optimizer_pre_hooks
            or _global_optimizer_post_hooks
            or torch.autograd._profiler_enabled()
        )
        run_step = type(self)._run_step
        if needs_hooks:
            run_step = self.profile_hook_step(run_step)
        return run_step(self, loss, weight=weight, closure=closure)

    # PyTorch would wrap every step for hooks and the profiler, which costs 2% of a small one.
    step.hooked = True  # type: ignore[attr-defined]

    def prefetch(self, *args: Any, **kwargs: Any) -> None:
        """Before `step`, pass the model's next inputs, so that their rows cost no round trip.

        For ids that the model computes itself, pass one dict `{embedding: ids}` instead.
        """
        replica = self._get_replica()
        if args and _is_keyed_by_embeddings(args[0]):
            ids_per_table = {
                replica.get_sparse_table(module.weight): copy_ids(raw_ids)
                for module, raw_ids in args[0].items()
            }
            replica.job.prefetch(ids_per_table)
        else:
            replica.prefetch_rows(args, kwargs)

    def pull(self) -> None:
        """Wait for this worker's pushes, and load the servers' current weights into the model."""
        replica = self._get_replica()
        replica.job.flush()
        replica.refresh_values(keep_modified=False)

    def register_scheduler(self, scheduler: Scheduler) -> Scheduler:
        """Save and restore `scheduler` with the job, and return it.

        It needs `state_dict` and `load_state_dict`. Register schedulers in a fixed order.
        """
        self._scheduler_tracker.register_scheduler(scheduler)
        return scheduler

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if len(self.optimizers) > 1:
            raise TypeError("this wraps several optimizers: call add_param_group on one of those")
        with ungroup_self_optimized_weights(self._model, self.param_groups):
            self.optimizer.add_param_group(param_group)
            try:
                self._register_new_groups()
            except ValueError:
                self.param_groups.pop()
                raise

    def state_dict(self) -> dict[str, Any]:
        """The state of SGD, Adagrad, Adam and AdamW is only in the job's checkpoints."""
        if len(self.optimizers) > 1:
            return {"optimizers": [optimizer.state_dict() for optimizer in self.optimizers]}
        return self.optimizer.state_dict() if self._local_optimizers else super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        states = state_dict.get("optimizers", [state_dict])
        if len(states) != len(self.optimizers):
            raise ValueError(
                f"state_dict is of {len(states)} optimizers, but this wraps {len(self.optimizers)}"
            )
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)

    def __reduce__(self) -> Any:
        raise TypeError("a DistributedOptimizer cannot be copied or pickled: use its state_dict()")

    def _get_replica(self) -> ModelReplica:
        if not self._replica:
            raise RuntimeError("this optimizer has no job: call fleet.init_worker() first")
        return self._replica

    def _run_step(self, loss: Any, weight: float | None, closure: Callable[[], Any] | None) -> Any:
        replica = self._get_replica()
        job, max_norm = replica.job, self._max_grad_norm
        if closure := (loss if callable(loss) else closure):
            with torch.enable_grad():
                loss = closure()
        self._reject_per_worker_clipping()
        self._register_new_groups()
        self._scheduler_tracker.prepare_step(job)
        for adapter, group in zip(self._group_adapters, self.param_groups[:], strict=True):
            if adapter:
                adapter.update_hyperparameters(group)
        if self._dumper:
            self._dumper.write_step(job.step, loss)
        replica.check_parameters()
        if self._step_runner:
            self._step_runner.run_step(StepArguments(loss, weight, closure, max_norm))
        elif self._uses_rounds:
            replica.push_step(loss, weight, max_norm)
        else:
            if max_norm is not None:
                replica.clip_own_gradients(max_norm)
            replica.push_step(loss, weight)
        for optimizer in self.optimizers:
            # This suppresses its schedulers' step-order warning.
            optimizer._opt_called = True  # type: ignore[attr-defined]
        self._observe_clipping(replica)
        self._phase_marker.finish_step()
        return loss if closure else None

    def _observe_clipping(self, replica: ModelReplica) -> None:
        if replica.is_check_step and self._uses_rounds and replica.job.num_workers > 1:
            self._clipping_detector.start_observing(replica.grouped_tensors)

    def _reject_per_worker_clipping(self) -> None:
        if self._clipping_detector.stop_observing() and not self.allow_per_worker_clipping:
            self._observe_clipping(self._get_replica())
            raise ValueError(
                "this worker clipped its own gradient, but one process would clip the mean of all "
                "workers: remove the call and pass max_grad_norm to DistributedOptimizer, or pass "
                "allow_per_worker_clipping=True"
            )

    def _wrap_optimizer(self, optimizer: Any, model: torch.nn.Module, prefix: str) -> None:
        """Run the part of the construction that needs no job."""
        if not isinstance(model, torch.nn.Module):
            raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
        self._model, self._prefix = model, prefix
        self._replica: ModelReplica | None = None
        self._step_runner: LocalStepRunner | None = None
        self._local_optimizers: dict[torch.optim.Optimizer, LocalOptimizer] = {}
        self._wrapped = wrapped = WrappedOptimizers(optimizer, model)
        self.optimizers, self.optimizer = wrapped.optimizers, wrapped.optimizers[0]
        self._group_adapters: list[ParamGroupAdapter | None] = [
            adapter for _, adapter in wrapped.iter_new_groups()
        ]
        group_self_optimized_weights(model, wrapped.groups)
        defaults = {
            key: value
            for key, value in self.optimizer.defaults.items()
            if all(key in item.defaults for item in self.optimizers)
        }
        # The base constructor would create separate parameter groups.
        self.__setstate__({"defaults": defaults, "param_groups": wrapped.groups})
        self._scheduler_tracker = SchedulerTracker(wrapped, self, self._invalidate_local_state)
        self._share_state()
        for item in self.optimizers:
            item.register_load_state_dict_post_hook(self._handle_loaded_state)

    def _join_job(self, job: Job, strategy: Strategy) -> None:
        """Declare the model's tables. `strategy` supplies debug options if the job's has none."""
        self._register_new_groups()
        self._group_adapters = adapters = self._wrapped.make_adapters()
        rules = [adapter.optimizer if adapter else None for adapter in adapters]
        rule_per_tensor = {
            tensor: rule
            for rule, group in zip(rules, self._wrapped.groups, strict=True)
            for tensor in group["params"]
        }
        try:
            replica = ModelReplica(job, self._model, self._prefix, rule_per_tensor, rules[0])
            self._create_local_optimizers(replica)
        except ValueError as error:
            error.add_note(
                f"The model's tables were being declared with prefix={self._prefix!r}. Models that "
                "share a job need one DistributedOptimizer and one prefix each."
            )
            raise
        self._replica = replica
        self._uses_rounds = get_mode_policy(job.strategy.resolve().mode).uses_rounds
        writer = DumpWriter.from_strategies([job.strategy, strategy], job.rank)
        self._dumper = writer and ModelDumper(writer, self._model, self._prefix, replica)
        for wrapped in self.optimizers:
            if (local_optimizer := self._local_optimizers.get(wrapped)) is None:
                self._optimizer_step_pre_hooks.update(wrapped._optimizer_step_pre_hooks)
                self._optimizer_step_post_hooks.update(wrapped._optimizer_step_post_hooks)
            wrapped.register_step_pre_hook(functools.partial(_reject_direct_step, local_optimizer))
        has_embeddings = any(isinstance(item, TableModule) for item in self._model.modules())
        self._phase_marker = PhaseMarker(job, self._model, has_embeddings)
        self._clipping_detector = ClippingDetector()
        self._observe_clipping(replica)
        # Checkpoints store this name.
        job.track(f"optimizer of {min(self.tables, default='nothing')}", self._scheduler_tracker)
        self._scheduler_tracker.finish_set_up()
        job.on_refresh(self._refresh_model)
        if self._step_runner:
            self._step_runner.refresh_state()

    def _create_local_optimizers(self, replica: ModelReplica) -> None:
        count_per_class: Counter[str] = Counter()
        for optimizer in self._wrapped.list_local_optimizers():
            class_name = type(optimizer).__name__
            count_per_class[class_name] += 1
            name = f"{self._prefix}.{class_name}_state_{count_per_class[class_name]}"
            self._local_optimizers[optimizer] = LocalOptimizer(
                replica.job,
                name.removeprefix("."),
                optimizer,
                replica.name_per_parameter,
                replica.new_parameters,
            )
        if self._local_optimizers:
            self._step_runner = make_step_runner(replica, list(self._local_optimizers.values()))

    def _register_new_groups(self) -> None:
        """Groups may be added through any of the optimizers."""
        if not self._wrapped.has_new_groups:
            return
        for group, adapter in self._wrapped.iter_new_groups():
            if self._replica:
                self._replica.add_param_group(
                    group["params"], adapter.optimizer if adapter else None
                )
            self._group_adapters.append(adapter)
        self._scheduler_tracker.observe_param_groups()
        for local_optimizer in self._local_optimizers.values():
            local_optimizer.record_new_groups()

    def _share_state(self) -> None:
        states = [optimizer.state for optimizer in self.optimizers]
        self.state = states[0] if len(states) == 1 else ChainMap(*states)  # type: ignore[assignment]

    def _handle_loaded_state(self, optimizer: torch.optim.Optimizer) -> None:
        """`load_state_dict` replaces an optimizer's state and groups."""
        self._share_state()
        local_optimizer = self._local_optimizers.get(optimizer)
        if local_optimizer and local_optimizer.is_running:
            return  # It restores the groups itself.
        self._scheduler_tracker.observe_param_groups()
        if local_optimizer:
            local_optimizer.record_initial_state()

    def _invalidate_local_state(self) -> None:
        if self._step_runner:
            self._step_runner.invalidate_state()

    def _refresh_model(self) -> None:
        replica = self._get_replica()
        self._scheduler_tracker.replay_missed_steps(replica.job.step)
        if self._step_runner:
            self._step_runner.refresh_state()
        replica.refresh_values(keep_modified=True)
        self._phase_marker.remove_hook()


def _is_keyed_by_embeddings(value: Any) -> bool:
    return isinstance(value, Mapping) and any(isinstance(key, TableModule) for key in value)


def _reject_direct_step(local_optimizer: LocalOptimizer | None, *_: Any) -> None:
    if not (local_optimizer and local_optimizer.is_running):
        raise RuntimeError("this optimizer is wrapped: call step() on its DistributedOptimizer")
