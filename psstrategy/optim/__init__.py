"""Optimizers that run on the servers, and learning-rate schedules for them."""

from psstrategy.kernels.optimizer_layout import HYPERPARAMETER_COUNT
from psstrategy.optim.optimizers import (
    SGD,
    Adagrad,
    Adam,
    AdamW,
    Ftrl,
    Optimizer,
    RowWiseAdagrad,
)
from psstrategy.optim.schedules import CosineDecay, ExponentialDecay, LinearWarmup, StepDecay

__all__ = [
    "HYPERPARAMETER_COUNT",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "CosineDecay",
    "ExponentialDecay",
    "Ftrl",
    "LinearWarmup",
    "Optimizer",
    "RowWiseAdagrad",
    "StepDecay",
]
