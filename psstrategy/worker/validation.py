"""Validation of the arguments that a script passes to its `Job`."""

import contextlib
import math
import warnings
from typing import Any

import numpy as np

from psstrategy.consistency.leases import LoopSpec
from psstrategy.consistency.mode_policy import get_mode_policy
from psstrategy.goodput.batch_choice import BatchSizeLimits
from psstrategy.optim import Optimizer
from psstrategy.strategy import Settings
from psstrategy.validation import validate_integer
from psstrategy.worker.config import read_batch_size_override

_MAX_SAMPLE_COUNT = 2**48


def build_loop_spec(sample_count: int, epoch_count: int, shuffle: bool, seed: int) -> LoopSpec:
    loop_spec = LoopSpec(
        validate_integer("job.batches: n", sample_count, 0, _MAX_SAMPLE_COUNT),
        validate_integer("job.batches: epochs", epoch_count, 0, 2**62),
        bool(shuffle),
        validate_integer("job.batches: seed", seed, -(2**63), 2**64 - 1) % 2**64,
    )
    if loop_spec.total_sample_count >= 2**63:
        raise ValueError(
            f"job.batches: n={sample_count} times epochs={epoch_count} must be below 2**63"
        )
    return loop_spec


def resolve_batch_sizes(
    batch_size: int,
    max_batch_size: int | None,
    max_atomic_batch_size: int | None,
    settings: Settings,
) -> tuple[int, BatchSizeLimits | None]:
    """Return the initial batch size, and its limits if it is adaptive."""
    batch_size = validate_integer("job.batches: batch_size", batch_size, 1, _MAX_SAMPLE_COUNT)
    if max_batch_size is None and max_atomic_batch_size is not None:
        raise ValueError("job.batches: max_atomic_batch_size needs a max_batch_size")
    max_size = _validate_limit("max_batch_size", max_batch_size, batch_size) or batch_size
    max_atomic_size = _validate_limit("max_atomic_batch_size", max_atomic_batch_size, batch_size)
    if max_size > batch_size and not get_mode_policy(settings.mode).measures_gradient_noise:
        warnings.warn(
            f"job.batches: the batch size stays {batch_size}, since max_batch_size needs sync: "
            f"statistical efficiency is unknown in {settings.mode.value}",
            stacklevel=3,
        )
        max_size = batch_size
    initial_size = read_batch_size_override() or batch_size
    if max_size <= max(batch_size, initial_size):
        return initial_size, None
    accumulation_steps = settings.accumulation_steps
    return initial_size, BatchSizeLimits(
        initial_size * accumulation_steps,
        max_size * accumulation_steps,
        max(initial_size, min(max_size, max_atomic_size or max_size)),
        accumulation_steps,
    )


def get_optimizer_layout(table_name: str, optimizer: Optimizer) -> dict[str, Any]:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"table {table_name!r}: the optimizer must come from psstrategy.optim, such as "
            f"ps.optim.SGD(lr=0.1), not {optimizer!r}"
        )
    return optimizer.get_state_layout()


def to_float(label: str, value: Any) -> float:
    if not isinstance(value, str | bytes):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            return float(value.item() if hasattr(value, "item") else value)
    raise TypeError(f"{label} must be one number, not {value!r}")


def to_float32(table_name: str, label: str, value: Any) -> np.ndarray:
    """Convert `value` to a float32 array. Elements beyond its range become infinite."""
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise TypeError(
            f"table {table_name!r}: {label} is not an array of numbers: {error}"
        ) from None
    if array.dtype.kind not in "fiub" and array.dtype.name != "bfloat16":
        raise TypeError(f"table {table_name!r}: {label} must hold real numbers, not {array.dtype}")
    with np.errstate(over="ignore"):
        return array.astype(np.float32, copy=False)


def validate_weight(weight: Any) -> float:
    if not 0 <= (value := to_float("job.push: weight", weight)) < math.inf:
        raise ValueError(f"job.push: weight must be finite and at least 0, not {weight!r}")
    return value


def _validate_limit(name: str, limit: int | None, batch_size: int) -> int | None:
    if limit is None:
        return None
    limit = validate_integer(f"job.batches: {name}", limit, 1, _MAX_SAMPLE_COUNT)
    if limit < batch_size:
        raise ValueError(
            f"job.batches: {name} is {limit}, below batch_size={batch_size}: both are per worker, "
            "and batches only grow"
        )
    return limit
