"""Scales hyperparameters to a larger batch than the one they were tuned for."""

import math
import struct

from psstrategy.kernels.optimizer_layout import HYPERPARAMETER_COUNT, LR, MAXIMIZE, WEIGHT_DECAY

_HYPERPARAMETER_STRUCT = struct.Struct(f"<{HYPERPARAMETER_COUNT}d")


def scale_hyperparameters(
    hyperparameters: bytes, optimizer_kind: str, batch_scale: float, gain: float
) -> bytes:
    """For a step on `batch_scale` times the samples, with the progress of `gain` unscaled steps.

    SGD's learning rate is multiplied by `gain` (AdaScale; Johnson et al., 2020), and Adam's by its
    square root. Adaptive optimizers divide by past gradients, which were noisier and thus larger,
    so scaling only the learning rate would make their steps too small. Adam's gradient is therefore
    scaled to its former magnitude. Adagrad and Ftrl get the sum of the small batches' gradients,
    so that their effective learning rate decays with the number of samples.
    """
    if optimizer_kind == "SGD":
        lr_scale, gradient_scale = gain, 1.0
    elif optimizer_kind in ("Adam", "AdamW"):
        lr_scale = gradient_scale = math.sqrt(gain)
    else:
        lr_scale, gradient_scale = 1.0, batch_scale
    values = list(_HYPERPARAMETER_STRUCT.unpack(hyperparameters))
    values[LR] *= lr_scale
    values[WEIGHT_DECAY] *= gradient_scale
    return fold_gradient_scale(_HYPERPARAMETER_STRUCT.pack(*values), gradient_scale)


def fold_gradient_scale(hyperparameters: bytes, gradient_scale: float) -> bytes:
    """The kernels multiply the gradient by 1 - 2 * MAXIMIZE, so scaling it needs no extra pass."""
    values = list(_HYPERPARAMETER_STRUCT.unpack(hyperparameters))
    values[MAXIMIZE] = (1 - gradient_scale * (1 - 2 * values[MAXIMIZE])) / 2
    return _HYPERPARAMETER_STRUCT.pack(*values)
