"""The "autotuning" section of a config file."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Self

from psstrategy.autotune.score_target import BUILT_IN_METRICS, TIME_TO_PREFIX, parse_score
from psstrategy.strategy import files
from psstrategy.strategy.validators import (
    Validator,
    allow_none,
    integer_validator,
    make_choice_validator,
    make_value_error,
    suggest_name,
    validate_boolean,
    validate_directory,
    validate_names,
)
from psstrategy.validation import validate_number

_ZERO_REASON = "ZeRO shards a model over GPUs, whereas here the servers hold it"
_MODEL_INFO_REASON = "it is used to estimate the GPU memory of ZeRO stages, and there are none"
# DeepSpeed's keys that have no equivalent here.
_REASON_PER_UNSUPPORTED_KEY = {
    "zero_optimization": _ZERO_REASON,
    "zero_stages": _ZERO_REASON,
    "mp_size": "there is no model parallelism, since every worker runs the whole network",
    "model_info": _MODEL_INFO_REASON,
    "model_info_path": _MODEL_INFO_REASON,
    "metric_path": "each trial's metrics are written to metrics.json in its directory",
}


def reject_unsupported_key(key: str) -> None:
    if reason := _REASON_PER_UNSUPPORTED_KEY.get(key):
        raise ValueError(f"{key!r} does not apply to a parameter server: {reason}. Remove it.")


def validate_arg_mappings(key: str, value: Any) -> dict[str, str]:
    """Return the script's flag per config key, with whitespace stripped from both."""
    mappings = {} if value is None else value
    if not isinstance(mappings, Mapping) or not all(
        isinstance(text, str) and text.strip() for pair in mappings.items() for text in pair
    ):
        raise make_value_error(key, 'a mapping of keys to flags, such as {"lr": "--lr"}', value)
    return {name.strip(): flag.strip() for name, flag in mappings.items()}


def _make_number_validator(minimum: float, below: float = math.inf) -> Validator:
    expected = f"a number of at least {minimum:g}"
    if below < math.inf:
        expected += f" and below {below:g}"

    def validate(key: str, value: Any) -> float:
        with contextlib.suppress(TypeError, ValueError):
            number = validate_number(key, float(value) if isinstance(value, str) else value, below)
            if number >= minimum:
                return number
        raise make_value_error(key, expected, value)

    return validate


def _validate_metric(key: str, value: Any) -> str:
    """The name of a logged score stands for the time to reach it."""
    with contextlib.suppress(ValueError):
        return make_choice_validator(*BUILT_IN_METRICS)(key, value)
    if isinstance(value, str):
        metric = TIME_TO_PREFIX + value.strip().removeprefix(TIME_TO_PREFIX)
        with contextlib.suppress(ValueError):
            parse_score(metric)
            return metric
    expected = f"one of {', '.join(BUILT_IN_METRICS)}, or for a score that the script logs"
    raise make_value_error(key, f"{expected} time_to_NAME:max or time_to_NAME:min", value)


def _define_option(validator: Validator, default: Any) -> Any:
    validator = allow_none(validator) if default is None else validator
    return field(default=default, metadata={"validator": validator})


@dataclass(frozen=True)
class AutotuningOptions:
    """Each field is the key with the same name, as described in docs/autotuning.md."""

    enabled: bool = _define_option(validate_boolean, True)
    results_dir: str = _define_option(validate_directory, "autotuning_results")
    exps_dir: str = _define_option(validate_directory, "autotuning_exps")
    overwrite: bool = _define_option(validate_boolean, False)
    metric: str = _define_option(_validate_metric, "time_to_loss")
    start_profile_step: int = _define_option(integer_validator(0), 3)
    end_profile_step: int | None = _define_option(integer_validator(1), None)
    tuner_type: str = _define_option(
        make_choice_validator("model_based", "gridsearch", "random"), "model_based"
    )
    tuner_early_stopping: int | None = _define_option(allow_none(integer_validator(0)), 5)
    tuner_num_trials: int = _define_option(integer_validator(1), 50)
    fast: bool = _define_option(validate_boolean, False)
    min_train_batch_size: int = _define_option(integer_validator(1), 1)
    max_train_batch_size: int | None = _define_option(integer_validator(1), None)
    min_train_micro_batch_size_per_gpu: int | None = _define_option(integer_validator(1), None)
    max_train_micro_batch_size_per_gpu: int | None = _define_option(integer_validator(1), None)
    num_tuning_micro_batch_sizes: int = _define_option(integer_validator(1), 3)
    quality_tolerance: float = _define_option(_make_number_validator(0, 1), 0.01)
    baseline_seconds: float = _define_option(_make_number_validator(0.1), 60.0)
    trial_time_limit: float | None = _define_option(_make_number_validator(0.1), None)
    max_parallel_trials: int | None = _define_option(integer_validator(1), None)
    shared_paths: Sequence[str] = _define_option(validate_names, ())
    arg_mappings: Mapping[str, str] = field(
        default_factory=dict, metadata={"validator": validate_arg_mappings}
    )

    def __post_init__(self) -> None:
        for name in ("train_batch_size", "train_micro_batch_size_per_gpu"):
            minimum, maximum = getattr(self, f"min_{name}"), getattr(self, f"max_{name}")
            if minimum and maximum and minimum > maximum:
                raise ValueError(f"min_{name} is {minimum}, which is above max_{name}, {maximum}")
        if self.end_profile_step is not None and self.end_profile_step <= self.start_profile_step:
            raise ValueError(
                f"end_profile_step is {self.end_profile_step}, and must be above "
                f"start_profile_step, {self.start_profile_step}"
            )

    @classmethod
    def from_dict(cls, section: Any) -> Self:
        if not isinstance(section, Mapping):
            raise make_value_error('"autotuning"', "a JSON object", section)
        validators = {option.name: option.metadata["validator"] for option in fields(cls)}
        values = files.normalize_pairs(section.items())
        for name in values:
            reject_unsupported_key(name)
            if name not in validators:
                raise ValueError(
                    f'"autotuning" has no key {name!r}. {suggest_name(name, validators)}'
                )
        return cls(**{name: validators[name](name, value) for name, value in values.items()})
