"""The update rule and the stored state that a server derives from an optimizer's state layout."""

from collections.abc import Mapping
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from psstrategy.kernels.optimizer_layout import (
    DECAY_STAMP_WIDTH,
    DECOUPLED_WEIGHT_DECAY,
    HYPERPARAMETER_COUNT,
    RULE_ADAGRAD,
    RULE_ADAM,
    RULE_AMSGRAD,
    RULE_FTRL,
    RULE_MOMENTUM,
    RULE_ROW_WISE_ADAGRAD,
    RULE_SGD,
    WEIGHT_DECAY,
)
from psstrategy.validation import validate_number

HYPERPARAMETER_BYTES = 8 * HYPERPARAMETER_COUNT
CATCH_UP_DECAY_KEY = "catch_up_decay"


class DecayKind(Enum):
    """How a row catches up on weight decay. The values are part of the checkpoint format."""

    UNIFORM = "uniform"
    """All values shrink by the same factor."""
    ADAPTIVE = "adaptive"
    """The decay is part of the gradient, which the optimizer divides by a value's accumulator."""


class UpdateRule(NamedTuple):
    """How values are updated, and the optimizer state that is stored with them."""

    code: int
    state_array_count: int
    initial_accumulator: float  # The initial value of the first state array. Others start at 0.
    decay_kind: DecayKind | None = None  # None without `catch_up_decay`.

    @property
    def is_adaptive(self) -> bool:
        """Whether a step divides the gradient by an accumulator of its squares."""
        return self.code not in (RULE_SGD, RULE_MOMENTUM)

    def get_state_width(self, dim: int) -> int:
        """The number of state floats in a row of `dim` values."""
        return 1 if self.code == RULE_ROW_WISE_ADAGRAD else self.state_array_count * dim

    def get_row_width(self, dim: int) -> int:
        """The number of floats in a row: its values, its state and its decay stamp, if any."""
        return dim + self.get_state_width(dim) + (DECAY_STAMP_WIDTH if self.decay_kind else 0)


def has_l2(packed_hyperparameters: bytes) -> bool:
    """Whether a step adds `weight_decay` times the values to the gradient."""
    hyperparameters = np.frombuffer(packed_hyperparameters)
    return hyperparameters[WEIGHT_DECAY] > 0 and not hyperparameters[DECOUPLED_WEIGHT_DECAY]


def remove_catch_up_decay(state_layout: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in state_layout.items() if key != CATCH_UP_DECAY_KEY}


def parse_update_rule(state_layout: Mapping[str, Any]) -> UpdateRule:
    """Parse the result of `Optimizer.get_state_layout()`."""
    match state_layout:
        case {"kind": "SGD", "momentum": bool(has_momentum)}:
            code, state_array_count = (RULE_MOMENTUM, 1) if has_momentum else (RULE_SGD, 0)
        case {"kind": "Adam" | "AdamW", "amsgrad": bool(is_amsgrad)}:
            code, state_array_count = (RULE_AMSGRAD, 3) if is_amsgrad else (RULE_ADAM, 2)
        case {"kind": "Adagrad"}:
            code, state_array_count = RULE_ADAGRAD, 1
        case {"kind": "RowWiseAdagrad"}:
            code, state_array_count = RULE_ROW_WISE_ADAGRAD, 1
        case {"kind": "Ftrl"}:
            code, state_array_count = RULE_FTRL, 2
        case _:
            raise ValueError(
                f"{state_layout!r} is not the state layout of an optimizer in psstrategy.optim"
            )
    key = "initial_accumulator_value"
    initial_accumulator = validate_number(key, state_layout.get(key, 0.0))
    has_decay = CATCH_UP_DECAY_KEY in state_layout
    decay_kind = DecayKind(state_layout[CATCH_UP_DECAY_KEY]) if has_decay else None
    if decay_kind is DecayKind.ADAPTIVE and code in (RULE_SGD, RULE_MOMENTUM, RULE_FTRL):
        raise ValueError(f"{state_layout!r} has no accumulator for adaptive weight decay")
    return UpdateRule(code, state_array_count, initial_accumulator, decay_kind)


def parse_dense_update_rule(state_layout: Mapping[str, Any]) -> UpdateRule:
    rule = parse_update_rule(state_layout)
    if rule.code == RULE_ROW_WISE_ADAGRAD:
        raise ValueError("RowWiseAdagrad supports only sparse tables; use Adagrad on a dense table")
    return rule
