"""Lightning's `Strategy` interface, on a job and a `DistributedOptimizer`."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.strategies import Strategy
from lightning.pytorch.utilities.rank_zero import rank_zero_only, rank_zero_warn
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from psstrategy.bootstrap import connect
from psstrategy.errors import JobError
from psstrategy.job_environment import discard_ancestor_job, get_torchrun_rank
from psstrategy.lightning import job_state, validation
from psstrategy.lightning.launcher import InProcessLauncher
from psstrategy.lightning.sharded_loader import ShardedLoader
from psstrategy.lightning.validation import make_option_error
from psstrategy.lightning.worker_group import WorkerGroup
from psstrategy.strategy import Strategy as JobStrategy
from psstrategy.torch import DistributedOptimizer
from psstrategy.worker import Job, WorkerConfig

# Nothing resumes from a temporary directory, so periodic checkpoints would be wasted.
_TEMPORARY_CHECKPOINT_SECONDS = 86_400.0
_OWN_SHARDING_ADVICE = (
    "give each trainer.global_rank its own part, and pass Trainer(use_distributed_sampler=False)"
)


class ParameterServerStrategy(Strategy):
    """Trains in the job of `psstrategy run`, or else in an embedded one.

    `strategy` and `connect_options` are the arguments of `psstrategy.connect`. The job stays open
    after `fit`, because it has the model's rows, until `close` or the end of the process.
    """

    strategy_name = "parameter_server"
    optimizers: list[torch.optim.Optimizer]

    def __init__(self, strategy: JobStrategy | None = None, **connect_options: Any) -> None:
        super().__init__()
        self._job_strategy, self._connect_options = strategy, connect_options
        discard_ancestor_job()
        config = connect_options.get("worker_config") or WorkerConfig.from_env()
        ranks = (config.rank, config.worker_count) if config else get_torchrun_rank()
        self.global_rank, self.world_size = ranks or (0, 1)
        self._is_embedded = config is None and self.world_size == 1
        rank_zero_only.rank = self.local_rank = self.global_rank
        # The Trainer assigns these three from its arguments.
        self.parallel_devices: list[torch.device] = []
        self.num_nodes, self._layer_sync = 1, None
        self._job: Job | None = None
        self._optimizer: DistributedOptimizer | None = None
        self._train_loader: ShardedLoader | None = None
        self._resumed_checkpoint: dict[str, Any] | None = None
        self._is_evaluation_sharded = self._has_stepped = False
        self._job_resources, self._run_resources = contextlib.ExitStack(), contextlib.ExitStack()

    @property
    def job(self) -> Job:
        if self._job is None:
            raise RuntimeError("the strategy has no job before Trainer.fit, validate or test")
        return self._job

    @property
    def root_device(self) -> torch.device:
        return self.parallel_devices[0]

    @property
    def is_global_zero(self) -> bool:
        return self.global_rank == 0

    def close(self) -> None:
        """Leave the job. The model's embeddings cannot be read afterwards."""
        self._job_resources.close()

    def setup_environment(self) -> None:
        super().setup_environment()
        if self._job is None:
            options = self._connect_options
            if self._is_embedded and not options.get("checkpoint_dir"):
                options = options | self._make_temporary_checkpoint_options()
            self._job = self._job_resources.enter_context(connect(self._job_strategy, **options))
            # Lightning's checkpoints have the data position, and a lost worker fails the job.
            self._job.allow_repeats()

    def setup(self, trainer: Trainer) -> None:
        super().setup(trainer)
        self._is_evaluation_sharded = False
        self._run_resources.enter_context(
            self._group.synchronize_metrics(self._module, self._is_data_sharded)
        )

    def setup_optimizers(self, trainer: Trainer) -> None:
        validation.validate_fit_options(trainer)
        checkpoint, self._resumed_checkpoint = self._resumed_checkpoint, None
        if self.job.step and not checkpoint:
            raise JobError(
                f"the job is at step {self.job.step} and the Trainer at 0, because this worker "
                "replaces a lost one or --checkpoint-dir has a checkpoint: run the job again with "
                "a new --checkpoint-dir or none, and with Trainer.fit(ckpt_path=...) to resume"
            )
        super().setup_optimizers(trainer)
        if len(self.optimizers) > 1:
            raise make_option_error(
                "several optimizers",
                "use one with several parameter groups, or a loop with DistributedOptimizer",
            )
        self._optimizer = DistributedOptimizer(self.optimizers[0], self._module, self.job)
        self._optimizer.register_step_pre_hook(_run_closure_first)
        self.optimizers = [self._optimizer]
        if checkpoint:
            validation.require_restored_weights(self._module, checkpoint["state_dict"])
        # The strategy's own hooks run last, when other callbacks may have swapped the weights.
        callback = LambdaCallback(
            on_validation_start=self._pull_weights, on_train_end=self._pull_weights
        )
        trainer.callbacks.insert(0, callback)
        # `Trainer(gradient_clip_val=)` and `LightningModule.clip_gradients` both end here.
        plugin: Any = self.precision_plugin
        plugin.clip_grad_by_norm, plugin.clip_grad_by_value = _set_max_norm, _reject_value_clipping

    def process_dataloader(self, dataloader: Any) -> Any:
        trainer = self._trainer
        is_sharded = not trainer._accelerator_connector.use_distributed_sampler or isinstance(
            getattr(dataloader, "sampler", None), DistributedSampler
        )
        if not trainer.training:
            self._is_evaluation_sharded |= is_sharded
            return dataloader
        if is_sharded:
            return dataloader
        if isinstance(dataloader, DataLoader) and not isinstance(
            dataloader.dataset, IterableDataset
        ):
            self._train_loader = ShardedLoader(dataloader, trainer, self._group.gather_values)
            return self._train_loader
        if self.world_size > 1:
            raise make_option_error("dividing an iterable among workers", _OWN_SHARDING_ADVICE)
        return dataloader

    def on_train_start(self) -> None:
        if self._train_loader and self._trainer.train_dataloader is not self._train_loader:
            raise make_option_error(
                "dividing several training loaders",
                f"use one over a StackDataset or ConcatDataset, or {_OWN_SHARDING_ADVICE}",
            )

    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        loss_scale = self._train_loader.loss_scale if self._train_loader else 1.0
        return super().backward(closure_loss * loss_scale, *args, **kwargs)

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        def compute_step_loss() -> Any:
            """Undo Lightning's division, for the run's record."""
            loss = closure()
            return None if loss is None else loss * self._trainer.accumulate_grad_batches

        if self._train_loader:
            kwargs["weight"] = self._train_loader.pop_sample_count() or None
        output = super().optimizer_step(optimizer, compute_step_loss, model, **kwargs)
        optimizer.max_grad_norm, self._has_stepped = None, True
        return output

    def on_validation_end(self) -> None:
        if self.is_global_zero and not self._trainer.sanity_checking:
            self.job.log(**self._trainer.callback_metrics)

    def teardown(self) -> None:
        self._run_resources.close()
        super().teardown()

    def model_to_device(self) -> None:
        self._module.to(self.root_device)

    def barrier(self, name: str | None = None) -> None:
        # Not `job.barrier`, which a resumed job numbers as part of its data position.
        if self._job:
            self._group.gather_values(0)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return self._group.broadcast_object(obj, src) if self._job else obj

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not (torch.is_tensor(tensor) and self._is_data_sharded()):
            return tensor
        return self._group.reduce_tensor(tensor, reduce_op)

    def all_gather(
        self, tensor: torch.Tensor, group: Any = None, sync_grads: bool = False
    ) -> torch.Tensor:
        if sync_grads and self.world_size > 1:
            raise make_option_error(
                "all_gather(sync_grads=True)", "compute the loss from this worker's batch"
            )
        if not self._is_data_sharded():
            return tensor.unsqueeze(0)
        return torch.stack(self._group.gather_values(tensor))

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        true_count = sum(map(bool, self._group.gather_values(bool(decision))))
        return true_count == self.world_size if all else true_count > 0

    def lightning_module_state_dict(self) -> dict[str, Any]:
        self._pull_weights()
        return super().lightning_module_state_dict()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None
    ) -> None:
        if not self.is_global_zero:
            return
        name = ""
        if "optimizer_states" in checkpoint and not self.job.has_checkpoints:
            rank_zero_warn(
                "the job has no checkpoint directory, so Lightning's checkpoints lack the servers' "
                "optimizer state and cannot be resumed: pass --checkpoint-dir or checkpoint_dir="
            )
        elif "optimizer_states" in checkpoint:
            name = job_state.copy_job_state(self.job.save(job_state.TAG), str(filepath))
            checkpoint[job_state.CHECKPOINT_KEY] = name
        super().save_checkpoint(checkpoint, filepath, storage_options)
        job_state.remove_job_states(str(filepath), retained_name=name)

    def remove_checkpoint(self, filepath: Any) -> None:
        super().remove_checkpoint(filepath)
        if self.is_global_zero:
            job_state.remove_job_states(str(filepath))

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        return self._resumed_checkpoint or super().load_checkpoint(checkpoint_path, weights_only)

    def _configure_launcher(self) -> None:
        """The Trainer's constructor calls this after it has assigned its options."""
        if len(self.parallel_devices) > 1 or self.num_nodes > 1:
            raise make_option_error(
                "devices or num_nodes above 1",
                "pass devices=1, and start one worker per device with psstrategy run --workers",
            )
        if self._layer_sync:
            raise make_option_error("sync_batchnorm", "use LayerNorm or GroupNorm")
        self._launcher = InProcessLauncher(self._prepare_fit)

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _trainer(self) -> Trainer:
        return self._module.trainer

    @property
    def _group(self) -> WorkerGroup:
        return WorkerGroup(self.job, self.world_size)

    def _prepare_fit(self, checkpoint_path: str | None, weights_only: bool | None) -> None:
        if self._optimizer or (self._job and checkpoint_path):
            raise make_option_error(
                "a second fit, or a resume after validate or test",
                "run the script again, with Trainer.fit(ckpt_path=...) as its first call",
            )
        if checkpoint_path:
            self._resumed_checkpoint = self.load_checkpoint(checkpoint_path, weights_only)
            url = job_state.find_job_state(self._resumed_checkpoint, checkpoint_path)
            self._connect_options |= {"init_from": url, "init_exclude": ()}

    def _make_temporary_checkpoint_options(self) -> dict[str, Any]:
        """Optimizer state reaches a Lightning checkpoint through the job's checkpoint directory."""
        if os.environ.get("PSSTRATEGY_CHECKPOINT_DIR"):
            return {}
        directory = tempfile.TemporaryDirectory(prefix="psstrategy-")
        path = self._job_resources.enter_context(directory)
        return {"checkpoint_dir": path, "checkpoint_every": _TEMPORARY_CHECKPOINT_SECONDS}

    def _is_data_sharded(self) -> bool:
        """Otherwise each worker has every sample, and a reduction would count them again."""
        trainer = self._trainer
        is_evaluating = trainer.evaluating or trainer.sanity_checking or trainer.predicting
        return self.world_size > 1 and (self._is_evaluation_sharded or not is_evaluating)

    def _pull_weights(self, *hook_arguments: Any) -> None:
        """Give all workers the same weights, which outside sync mode they do not have."""
        if self._optimizer is None:
            return
        if self._has_stepped:
            self.job.flush()
        if self.reduce_boolean_decision(self._has_stepped, all=False):
            self._optimizer.pull()
            self.barrier()
        self._has_stepped = False


def _run_closure_first(
    optimizer: torch.optim.Optimizer, args: tuple, kwargs: dict[str, Any]
) -> tuple[tuple, dict[str, Any]] | None:
    """Lightning clips inside the closure, but `step` reads `max_grad_norm` before calling it."""
    if (closure := kwargs.get("closure")) is None:
        return None
    with torch.enable_grad():
        losses = [closure()]
    return args, kwargs | {"closure": lambda: losses.pop() if losses else closure()}


def _set_max_norm(optimizer: Any, max_norm: float) -> None:
    getattr(optimizer, "_optimizer", optimizer).max_grad_norm = max_norm


def _reject_value_clipping(optimizer: Any, max_value: float) -> None:
    raise make_option_error("gradient_clip_algorithm='value'", "use 'norm'")
