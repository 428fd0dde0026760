"""Refuses the Trainer's options and states that a job cannot honour."""

from collections.abc import Mapping
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import (
    BatchSizeFinder,
    LearningRateFinder,
    ModelPruning,
    StochasticWeightAveraging,
)

from psstrategy.errors import MismatchError

_TUNER_ADVICE = "tune with psstrategy run --autotuning"
_ADVICE_PER_CALLBACK: dict[type, str] = {
    BatchSizeFinder: _TUNER_ADVICE,
    LearningRateFinder: _TUNER_ADVICE,
    ModelPruning: "prune the trained model",
    StochasticWeightAveraging: "keep a torch.optim.swa_utils.AveragedModel in a callback",
}


def make_option_error(option: str, advice: str) -> ValueError:
    return ValueError(f"ParameterServerStrategy does not support {option}: {advice}")


def validate_fit_options(trainer: Trainer) -> None:
    if getattr(trainer.precision_plugin, "scaler", None):
        raise make_option_error(
            "precision='16-mixed', whose scaler skips steps on single workers", "use 'bf16-mixed'"
        )
    for callback in trainer.callbacks:
        for callback_type, advice in _ADVICE_PER_CALLBACK.items():
            if isinstance(callback, callback_type):
                raise make_option_error(callback_type.__name__, advice)
    if trainer.world_size > 1 and getattr(trainer, "_val_check_time_interval", None):
        raise make_option_error(
            "a time as val_check_interval, which differs between workers",
            "pass a number of batches",
        )


def require_restored_weights(module: LightningModule, saved_state: Mapping[str, Any]) -> None:
    """Raise unless the job's weights, which `module` has pulled, are those of `ckpt_path`."""
    skipped_names = {name for name, _ in module.named_buffers()} | {
        name for name, parameter in module.named_parameters() if not parameter.requires_grad
    }
    for name, value in module.state_dict().items():
        is_compared = torch.is_tensor(value) and value.is_floating_point()
        if not is_compared or name in skipped_names or name not in saved_state:
            continue
        if not torch.equal(value.cpu(), saved_state[name].to("cpu", value.dtype)):
            raise MismatchError(
                f"the job's {name!r} differs from that of ckpt_path, because this worker replaces "
                "a lost one, or the job has started from --checkpoint-dir or --init-from: run it "
                "again without --init-from, and with a new --checkpoint-dir or none"
            )
