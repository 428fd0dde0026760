"""Weight decay for the rows that an update does not include (`catch_up_decay`).

The table's clock sums the decay of all its updates, and each row is stamped with the clock at its
last update. A read applies the difference to a copy, so pulls change no result. An update first
applies it to the row itself.
"""

import math
import struct
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from psstrategy import kernels
from psstrategy.kernels import optimizer_layout as layout
from psstrategy.optim.update_rules import DecayKind, UpdateRule, parse_update_rule
from psstrategy.tables.initializer import Initializer
from psstrategy.tables.sparse.row_store import RowStore
from psstrategy.tables.spec import DEFAULT_INIT_STD, SparseSpec

_MIN_EPS = 1e-30
_MIN_FACTOR = 1e-46  # It rounds to 0 in float32, but has a logarithm.
_IN_PLACE = np.empty(0, np.float32)


class DecayClock(NamedTuple):
    """Clocks of one table are ordered by time. The field order is part of the checkpoint format.

    Uniform decay multiplies a value by `exp(-exponent)`. Adaptive decay divides the exponent by
    `sqrt(accumulator) + eps` first, and moves the value by at most `distance`.
    """

    exponent: float = 0.0
    distance: float = 0.0
    eps: float = _MIN_EPS

    def encode_stamp(self) -> np.ndarray:
        return np.array([*_split_float(self.exponent), *_split_float(self.distance)], np.float32)


def _split_float(value: float) -> tuple[float, float]:
    high = struct.unpack("f", struct.pack("f", value))[0]
    return high, struct.unpack("f", struct.pack("f", value - high))[0]


def compute_uniform_exponent(rule: UpdateRule, hyperparameters: np.ndarray) -> float:
    """Return the negated logarithm of the factor by which one update decays a value."""
    lr = hyperparameters.item(layout.LR)
    if rule.code == layout.RULE_MOMENTUM:  # The total effect of one gradient, over all steps.
        momentum, dampening = hyperparameters[[layout.SGD_MOMENTUM, layout.SGD_DAMPENING]].tolist()
        lr *= (1 - dampening) / max(1 - momentum, _MIN_EPS)
    factor = 1 - lr * hyperparameters.item(layout.WEIGHT_DECAY)
    return -math.log(min(max(factor, _MIN_FACTOR), 1))


def _compute_adaptive_decay(
    rule: UpdateRule, hyperparameters: list[float], update_count: int
) -> tuple[float, float]:
    """Return the exponent and the distance of the table's update number `update_count`."""
    lr, weight_decay = hyperparameters[layout.LR], hyperparameters[layout.WEIGHT_DECAY]
    if not weight_decay:
        return 0.0, 0.0
    if rule.code in (layout.RULE_ADAM, layout.RULE_AMSGRAD):
        bias_correction = 1 - hyperparameters[layout.ADAM_BETA2] ** update_count
        return lr * weight_decay * math.sqrt(bias_correction), lr
    lr /= 1 + (update_count - 1) * hyperparameters[layout.ADAGRAD_LR_DECAY]
    return lr * weight_decay, lr


def decay_initializer(initializer: Initializer, rule: UpdateRule, clock: DecayClock) -> Initializer:
    """Return the distribution of the ids without a row, which have missed every update."""
    magnitude = abs(initializer.offset) + abs(initializer.scale)
    if not (clock.exponent and magnitude):
        return initializer
    factor = math.exp(-clock.exponent)
    if rule.decay_kind is DecayKind.ADAPTIVE:
        exponent = clock.exponent / (math.sqrt(rule.initial_accumulator) + clock.eps)
        factor = max(math.exp(-exponent), 1 - clock.distance / magnitude)
    return replace(
        initializer, offset=initializer.offset * factor, scale=initializer.scale * factor
    )


def decay_spec(spec: SparseSpec, clock: DecayClock) -> SparseSpec:
    """Return `spec` with the initial values that its ids have at `clock`."""
    if not clock.exponent:
        return spec
    rule = parse_update_rule(spec.optimizer)
    initializer = decay_initializer(spec.resolve_initializer(), rule, clock)
    return replace(spec, init_std=DEFAULT_INIT_STD, initializer=initializer)


def compute_decayed_values(spec: SparseSpec, rows: np.ndarray, clock: DecayClock) -> np.ndarray:
    """Return a copy of the values of `rows`, which are as a checkpoint stores them, at `clock`."""
    if not clock.exponent:
        return rows[:, : spec.dim].copy()
    rows, offset = rows.copy(), _get_accumulator_offset(parse_update_rule(spec.optimizer), spec.dim)
    kernels.decay_flat_rows(rows.ravel(), spec.dim, rows.shape[1], np.array(clock), offset)
    return rows[:, : spec.dim].copy()


def _get_accumulator_offset(rule: UpdateRule, dim: int) -> int:
    """The index in a row of the state that divides the gradient, which is the last state array."""
    return rule.state_array_count * dim if rule.decay_kind is DecayKind.ADAPTIVE else 0


class DecayTracker:
    """Owns the clock of one shard. Each method ignores slot 0."""

    def __init__(self, spec: SparseSpec, row_store: RowStore) -> None:
        self._initializer, self._row_store = spec.resolve_initializer(), row_store
        self._accumulator_offset = _get_accumulator_offset(row_store.rule, spec.dim)
        self.set_clock(DecayClock())

    def set_clock(self, clock: DecayClock) -> None:
        self.clock, self._clock_array = clock, np.array(clock)
        self._stamp = clock.encode_stamp()
        initializer = decay_initializer(self._initializer, self._row_store.rule, clock)
        self._row_store.set_initializer(initializer)

    def advance_clock(self, exponent: float, distance: float = 0.0, eps: float = _MIN_EPS) -> None:
        # Rounded to the precision of a stamp, so that a row that was just updated misses nothing.
        exponent = sum(_split_float(self.clock.exponent + exponent))
        distance = sum(_split_float(self.clock.distance + distance))
        self.set_clock(DecayClock(exponent, distance, max(eps, _MIN_EPS)))

    def record_update(
        self, slots: np.ndarray, hyperparameters: np.ndarray, update_count: int
    ) -> None:
        """The optimizer has applied this update's decay to the rows in `slots`."""
        rule = self._row_store.rule
        if rule.decay_kind is DecayKind.UNIFORM:
            self.advance_clock(compute_uniform_exponent(rule, hyperparameters))
        else:
            decay = _compute_adaptive_decay(rule, hyperparameters.tolist(), update_count)
            self.advance_clock(*decay, hyperparameters.item(layout.EPS))
        self.stamp_rows(slots)

    def decay_copies(self, slots: np.ndarray, values: np.ndarray) -> None:
        """`values` is a flat copy of the values in `slots`."""
        descriptor, offset = self._row_store.descriptor, self._accumulator_offset
        kernels.decay_stored_rows(descriptor, slots, self._clock_array, offset, values)

    def catch_up_rows(self, slots: np.ndarray) -> None:
        self.decay_copies(slots, _IN_PLACE)
        self.stamp_rows(slots)

    def stamp_rows(self, slots: np.ndarray) -> None:
        kernels.write_decay_stamps(self._row_store.descriptor, slots, self._stamp)
