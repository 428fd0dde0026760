"""The worker's communicator flags, which are strings as in Paddle."""

# ruff: noqa: RUF009 (`declare_key` returns an attrs field, which ruff cannot see)

import warnings
from collections.abc import Mapping
from typing import Any, NoReturn, Self

import attrs

from psstrategy.strategy.base_config import Config, UnknownKeyError, declare_key
from psstrategy.strategy.settings import Mode
from psstrategy.strategy.validators import (
    Validator,
    allow_text,
    integer_validator,
    make_value_error,
    read_environment_variable,
)

MERGE_COUNT = "communicator_max_merge_var_num"
QUEUE_SIZE = "communicator_send_queue_size"
_COMMON_FLAGS = (
    MERGE_COUNT,
    QUEUE_SIZE,
    "communicator_thread_pool_size",
    "communicator_send_wait_times",
)


def _validate_bit(name: str, value: Any) -> int:
    bit = {"0": 0, "false": 0, "1": 1, "true": 1}.get(str(value).strip().lower())
    if bit is None:
        raise make_value_error(name, "0 or 1", value)
    return bit


# Each flag's validator and default. A default of None means CPU_NUM.
_FLAG_SPECS: dict[str, tuple[Validator, int | None]] = {
    MERGE_COUNT: (integer_validator(1), None),
    QUEUE_SIZE: (integer_validator(1), None),
    "communicator_independent_recv_thread": (_validate_bit, 1),
    "communicator_min_send_grad_num_before_recv": (integer_validator(1), None),
    "communicator_thread_pool_size": (integer_validator(1), 5),
    "communicator_send_wait_times": (integer_validator(0), 5),
    "communicator_is_sgd_optimizer": (_validate_bit, 1),
    "rpc_deadline": (integer_validator(1), 180_000),
    "rpc_retry_times": (integer_validator(0), 3),
}


def _read_cpu_num() -> int:
    return read_environment_variable("CPU_NUM", integer_validator(1), 1)


class _FlagDict(dict[str, str]):
    """A dict that always contains every flag, each as a validated string."""

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def update(self, *args: Any, **kwargs: Any) -> None:
        validated = {}
        for name, value in dict(*args, **kwargs).items():
            if name not in _FLAG_SPECS:
                raise UnknownKeyError.for_key("TrainerRuntimeConfig", name, list(_FLAG_SPECS))
            validated[name] = str(allow_text(_FLAG_SPECS[name][0])(name, value))
        super().update(validated)

    def __ior__(self, values: Any) -> Self:  # type: ignore[override,misc]
        self.update(values)
        return self

    def setdefault(self, name: str, default: Any = None) -> str:
        if name not in self:
            self[name] = default
        return self[name]

    def _reject_removal(self, *_: Any) -> NoReturn:
        raise TypeError("a key of runtime_configs cannot be removed: assign it another value")

    __delitem__ = pop = popitem = clear = _reject_removal


def _merge_with_defaults(name: str, values: Any) -> _FlagDict:
    if not isinstance(values, Mapping):
        raise make_value_error(name, "a dict", values)
    flags = _FlagDict()
    for flag, (validator, default) in _FLAG_SPECS.items():
        flags[flag] = read_environment_variable(
            f"FLAGS_{flag}", validator, default or _read_cpu_num()
        )
    flags.update(values)
    return flags


@attrs.define(slots=False, kw_only=True)
class TrainerRuntimeConfig(Config):
    """How a worker queues, merges and sends its pushes.

    Defaults come from the environment at construction. `runtime_configs` may be changed in
    place; it accepts integers too, and stores every value as a string.
    """

    runtime_configs: dict[str, str] = declare_key(_merge_with_defaults, attrs.Factory(dict))

    def _validate_value(self, name: str, value: Any) -> Any:
        if name.lstrip("_") in _FLAG_SPECS:
            raise UnknownKeyError(
                f"TrainerRuntimeConfig doesn't have key {name!r} as an attribute. "
                f"Assign to runtime_configs[{name.lstrip('_')!r}]."
            )
        return super()._validate_value(name, value)

    def update(self, values: Mapping[str, Any]) -> None:
        self.runtime_configs.update(values)

    def to_dict(self) -> dict[str, Any]:
        return {name: int(value) for name, value in self.runtime_configs.items()}

    def get_communicator_flags(self) -> dict[str, str]:
        """Return a new dict of the flags that the strategy's mode uses, with its overrides."""
        mode = self._owner.mode if self._owner else Mode.ASYNC
        if mode is Mode.ASYNC:
            return dict(self.runtime_configs)
        flags = {name: self.runtime_configs[name] for name in _COMMON_FLAGS}
        override = str(self._owner.update_frequency if mode is Mode.GEO else _read_cpu_num())
        for name in (MERGE_COUNT, QUEUE_SIZE):
            if mode is not Mode.GEO and flags[name] != override:
                warnings.warn(
                    f"In {mode} mode {name} follows CPU_NUM: using {override}, not {flags[name]}",
                    stacklevel=2,
                )
            flags[name] = override
        return flags
