"""Optimizer configurations. Optimizer state is stored with the values, on the servers."""

import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from psstrategy.kernels.optimizer_layout import HYPERPARAMETER_COUNT
from psstrategy.optim.update_rules import CATCH_UP_DECAY_KEY, DecayKind
from psstrategy.validation import validate_number

LearningRate = float | Callable[[int], float]

_BOOLEAN_ARGUMENTS = ("nesterov", "amsgrad", "maximize", "decoupled_weight_decay", "catch_up_decay")


class Optimizer:
    """The base class of all optimizers.

    Constructor arguments are attributes. An assignment is validated and takes effect at the next
    push; one that would change the state layout raises ValueError. `lr` is a number or a function
    of the step. With `catch_up_decay`, `weight_decay` also acts on the rows that a push does not
    include.
    """

    lr: LearningRate
    maximize: bool
    catch_up_decay: bool
    _argument_names: tuple[str, ...]
    _packed_hyperparameters: bytes

    def __init__(self, **arguments: Any) -> None:
        self.__dict__["_argument_names"] = tuple(arguments)
        for name, value in arguments.items():
            self.__dict__[name] = self._validate_argument(name, value)
        self._repack_hyperparameters()

    def get_state_layout(self) -> dict[str, Any]:
        """The JSON-serializable arguments that determine the stored optimizer state."""
        raise NotImplementedError

    def pack_hyperparameters(self, step: int) -> bytes:
        """The hyperparameters to send with the push of the zero-based `step`."""
        if not callable(self.lr):
            return self._packed_hyperparameters
        lr = self.lr(step)
        if not (isinstance(lr, float) and 0 <= lr < 1e30):
            lr = validate_number(f"{type(self).__name__}: the scheduled lr of step {step}", lr)
        return struct.pack("<d", lr) + self._packed_hyperparameters[8:]

    def __setattr__(self, name: str, value: Any) -> None:
        class_name = type(self).__name__
        if name not in self._argument_names:
            raise AttributeError(
                f"{class_name} has no hyperparameter {name!r}; it has "
                + ", ".join(self._argument_names)
            )
        old_value, old_layout = self.__dict__[name], self.get_state_layout()
        self.__dict__[name] = self._validate_argument(name, value)
        try:
            if self.get_state_layout() != old_layout:
                raise ValueError(
                    f"{class_name}: changing {name} from {old_value!r} to {value!r} would change "
                    f"the stored state; pass it to {class_name}() instead"
                )
            self._repack_hyperparameters()
        except ValueError:
            self.__dict__[name] = old_value
            raise

    def __repr__(self) -> str:
        arguments = ", ".join(f"{name}={self.__dict__[name]!r}" for name in self._argument_names)
        return f"{type(self).__name__}({arguments})"

    def _get_rule_hyperparameters(self) -> tuple[float, ...]:
        """The hyperparameters from `WEIGHT_DECAY` on. Raises ValueError if they conflict."""
        raise NotImplementedError

    def _add_decay_kind(self, state_layout: dict[str, Any], kind: DecayKind) -> dict[str, Any]:
        return state_layout | ({CATCH_UP_DECAY_KEY: kind.value} if self.catch_up_decay else {})

    def _repack_hyperparameters(self) -> None:
        lr = 0.0 if callable(self.lr) else self.lr
        values = (lr, self.maximize, *self._get_rule_hyperparameters())
        padding = (0.0,) * (HYPERPARAMETER_COUNT - len(values))
        packed = struct.pack(f"<{HYPERPARAMETER_COUNT}d", *values, *padding)
        self.__dict__["_packed_hyperparameters"] = packed

    def _validate_argument(self, name: str, value: Any) -> Any:
        label = f"{type(self).__name__}: {name}"
        if name == "lr" and callable(value):
            return value
        if name in _BOOLEAN_ARGUMENTS:
            if not isinstance(value, int | np.bool_) or value not in (0, 1):
                raise TypeError(f"{label} must be True or False, not {value!r}")
            return bool(value)
        if name == "betas":
            if not isinstance(value, tuple | list) or len(value) != 2:
                raise TypeError(f"{label} must be a pair such as (0.9, 0.999), not {value!r}")
            return tuple(validate_number(f"{label}[{i}]", value[i], 1) for i in (0, 1))
        return validate_number(label, value)


class SGD(Optimizer):
    """`torch.optim.SGD`: `b = momentum * b + (1 - dampening) * g`, then `w -= lr * b`."""

    momentum: float
    dampening: float
    weight_decay: float
    nesterov: bool

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        catch_up_decay: bool = False,
    ) -> None:
        super().__init__(
            lr=lr,
            momentum=momentum,
            dampening=dampening,
            weight_decay=weight_decay,
            nesterov=nesterov,
            maximize=maximize,
            catch_up_decay=catch_up_decay,
        )

    def get_state_layout(self) -> dict[str, Any]:
        state_layout = {"kind": "SGD", "momentum": self.momentum != 0}
        return self._add_decay_kind(state_layout, DecayKind.UNIFORM)

    def _get_rule_hyperparameters(self) -> tuple[float, ...]:
        if self.nesterov and (self.momentum == 0 or self.dampening != 0):
            raise ValueError(
                "SGD: nesterov=True requires momentum > 0 and dampening=0, not "
                f"momentum={self.momentum} and dampening={self.dampening}"
            )
        return self.weight_decay, 0, 0, self.momentum, self.dampening, self.nesterov


class Adagrad(Optimizer):
    """`torch.optim.Adagrad`: `s += g**2`, then `w -= lr * g / (sqrt(s) + eps)`."""

    lr_decay: float
    weight_decay: float
    initial_accumulator_value: float
    eps: float

    def __init__(
        self,
        lr: LearningRate = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        *,
        maximize: bool = False,
        catch_up_decay: bool = False,
    ) -> None:
        super().__init__(
            lr=lr,
            lr_decay=lr_decay,
            weight_decay=weight_decay,
            initial_accumulator_value=initial_accumulator_value,
            eps=eps,
            maximize=maximize,
            catch_up_decay=catch_up_decay,
        )

    def get_state_layout(self) -> dict[str, Any]:
        accumulator = self.initial_accumulator_value
        state_layout = {"kind": "Adagrad", "initial_accumulator_value": accumulator}
        return self._add_decay_kind(state_layout, DecayKind.ADAPTIVE)

    def _get_rule_hyperparameters(self) -> tuple[float, ...]:
        return self.weight_decay, 0, self.eps, self.lr_decay


class RowWiseAdagrad(Adagrad):
    """Adagrad with one accumulator per row, `s += mean(g**2)`. For sparse tables only."""

    def get_state_layout(self) -> dict[str, Any]:
        return super().get_state_layout() | {"kind": "RowWiseAdagrad"}


class Adam(Optimizer):
    """`torch.optim.Adam` on dense tables and `torch.optim.SparseAdam` on sparse ones.

    With bias corrections `c1` and `c2`, the first is `w -= lr / c1 * m / (sqrt(v / c2) + eps)`
    and the second `w -= lr * sqrt(c2) / c1 * m / (sqrt(v) + eps)`.
    """

    betas: tuple[float, float]
    eps: float
    weight_decay: float
    amsgrad: bool
    decoupled_weight_decay: bool

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        catch_up_decay: bool = False,
    ) -> None:
        super().__init__(
            lr=lr,
            betas=betas,
            eps=eps,
            weight_decay=weight_decay,
            amsgrad=amsgrad,
            maximize=maximize,
            decoupled_weight_decay=decoupled_weight_decay,
            catch_up_decay=catch_up_decay,
        )

    def get_state_layout(self) -> dict[str, Any]:
        kind = DecayKind.UNIFORM if self.decoupled_weight_decay else DecayKind.ADAPTIVE
        return self._add_decay_kind({"kind": "Adam", "amsgrad": self.amsgrad}, kind)

    def _get_rule_hyperparameters(self) -> tuple[float, ...]:
        return self.weight_decay, self.decoupled_weight_decay, self.eps, *self.betas


class AdamW(Adam):
    """`torch.optim.AdamW`: `w *= 1 - lr * weight_decay`, then Adam's step."""

    def __init__(
        self,
        lr: LearningRate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        catch_up_decay: bool = False,
    ) -> None:
        super().__init__(
            lr,
            betas,
            eps,
            weight_decay,
            amsgrad,
            maximize=maximize,
            decoupled_weight_decay=True,
            catch_up_decay=catch_up_decay,
        )
        self.__dict__["_argument_names"] = tuple(
            name for name in self._argument_names if name != "decoupled_weight_decay"
        )

    def get_state_layout(self) -> dict[str, Any]:
        return super().get_state_layout() | {"kind": "AdamW"}


class Ftrl(Optimizer):
    """FTRL-Proximal (McMahan et al., 2013), whose `l1` drives weights to exactly 0.

    `z += lr * g - (sqrt(n + g**2) - sqrt(n)) * w` and `n += g**2`, then
    `w = (clip(z, -lr * l1, lr * l1) - z) / (beta + sqrt(n) + lr * l2)`. This `z` is the paper's
    times `lr`, so that a schedule may reach 0.
    """

    l1: float
    l2: float
    beta: float
    initial_accumulator_value: float

    def __init__(
        self,
        lr: LearningRate = 0.1,
        l1: float = 0,
        l2: float = 0,
        beta: float = 1.0,
        initial_accumulator_value: float = 0,
        *,
        maximize: bool = False,
    ) -> None:
        super().__init__(
            lr=lr,
            l1=l1,
            l2=l2,
            beta=beta,
            initial_accumulator_value=initial_accumulator_value,
            maximize=maximize,
        )

    def get_state_layout(self) -> dict[str, Any]:
        return {"kind": "Ftrl", "initial_accumulator_value": self.initial_accumulator_value}

    def _get_rule_hyperparameters(self) -> tuple[float, ...]:
        return 0, 0, 0, self.l1, self.l2, self.beta
