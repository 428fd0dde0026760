"""Enumerate the configurations of a search."""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from psstrategy.autotune.config import TUNER_KEYS, TunerConfig
from psstrategy.autotune.options import AutotuningOptions
from psstrategy.autotune.script_profile import ScriptProfile
from psstrategy.autotune.trial_config import (
    PARAMETER_KEY_PER_MODE,
    STRATEGY_SECTIONS,
    TrialConfig,
    format_strategy,
)
from psstrategy.strategy import parse_strategy

_MAX_SPACE_SIZE = 50_000
_DEFAULT_RANGES: dict[str, list[Any]] = {
    "mode": ["sync", "async", "half-async", "geo"],
    "max_staleness": [2, 8, 32],
    "update_frequency": [5, 25, 100],
    "wire_dtype": ["float32", "bfloat16"],
}
# Prefixes of the strategy keys that affect speed but not the trained values.
_PERFORMANCE_KEY_PREFIXES = (
    "program_config.slice_var_up",
    "program_config.split_method",
    "program_config.min_block_size",
    "build_strategy.fuse_small_tensors",
    "build_strategy.memory_optimize",
    "trainer_runtime_config.communicator_thread_pool_size",
    "server_runtime_config.",
)


@dataclass(frozen=True)
class ProcessLimits:
    """The upper ends of the default ranges. A listed worker count is limited by `slot_count`."""

    max_worker_count: int
    max_server_count: int
    slot_count: int | None = None

    def to_record(self) -> dict[str, Any]:
        return {
            "workers": self.max_worker_count,
            "servers": self.max_server_count,
            "slots": self.slot_count,
        }


def build_search_space(
    tuner_config: TunerConfig, limits: ProcessLimits, baseline: TrialConfig, profile: ScriptProfile
) -> tuple[list[TrialConfig], list[str]]:
    """Return the configurations other than `baseline`, and notes on what was excluded."""
    notes, auto_keys = [], set(tuner_config.auto_keys)
    if tuner_config.options.fast:
        auto_keys &= {"mode", "batch_size"}
    if not profile.uses_job_batches:
        # A custom data loader may give every worker the same data.
        auto_keys.discard("workers")
        notes.append("the script does not use job.batches, so only listed worker counts are tried")
        if not (baseline.batch_size and _can_pass_batch_size(tuner_config)):
            notes.append(
                "the batch size is not tuned either, unless arg_mappings names a flag for it and "
                "the command has that flag"
            )
            values_per_key = {
                key: values
                for key, values in tuner_config.values_per_key.items()
                if not key.endswith("batch_size")
            }
            tuner_config = replace(tuner_config, values_per_key=values_per_key)
            baseline = replace(baseline, batch_size=None)
    tuner_config = replace(tuner_config, auto_keys=frozenset(auto_keys))
    configs = list(
        _iterate_configs(tuner_config, limits, baseline, keep_total_batch=not profile.reports_loss)
    )
    if not profile.reports_loss:
        notes.append(
            "the script reports no loss, so only configurations that compute the same updates are "
            "tried; pass loss= to job.push to search all of them"
        )
        configs = [config for config in configs if _has_same_updates(config, baseline, profile)]
    configs, strategy_notes = _drop_invalid_strategies(configs, profile)
    configs = [config for config in dict.fromkeys(configs) if config != baseline]
    return configs, list(dict.fromkeys(notes + strategy_notes))


def list_fallback_configs(
    tuner_config: TunerConfig, limits: ProcessLimits, baseline: TrialConfig
) -> list[TrialConfig]:
    """Return the listed configurations, which can replace a `baseline` that fails."""
    configs = _iterate_configs(replace(tuner_config, auto_keys=frozenset()), limits, baseline)
    return [config for config in dict.fromkeys(configs) if config != baseline]


def validate_listed_values(tuner_config: TunerConfig, limits: ProcessLimits) -> None:
    """Raise the errors that can be detected before the first trial."""
    _validate_space_size(tuner_config.values_per_key)
    worker_count = max(tuner_config.values_per_key.get("workers", [1]))
    if limits.slot_count is not None and worker_count > limits.slot_count:
        raise ValueError(
            f"the config lists {worker_count} workers, but there are {limits.slot_count} slots"
        )


def _can_pass_batch_size(tuner_config: TunerConfig) -> bool:
    return any(
        tuner_config.get_mapped_flag(key)
        or (tuner_config.script_flag and key in tuner_config.values_per_key)
        for key in ("batch_size", "train_batch_size")
    )


def _drop_invalid_strategies(
    configs: list[TrialConfig], profile: ScriptProfile
) -> tuple[list[TrialConfig], list[str]]:
    """Return the configurations that are compatible with the script's strategy, and notes."""
    notes, valid_keys = [], set()
    keys = [(config.strategy, config.extra_values_json) for config in configs]
    for strategy, extra_values_json in dict.fromkeys(keys):
        config = TrialConfig(strategy, extra_values_json=extra_values_json)
        try:
            config.make_strategy(profile.strategy)
            valid_keys.add((strategy, extra_values_json))
        except ValueError as error:
            notes.append(f"{strategy} is excluded: {error}")
    return [config for config, key in zip(configs, keys, strict=True) if key in valid_keys], notes


def _iterate_configs(
    tuner_config: TunerConfig,
    limits: ProcessLimits,
    baseline: TrialConfig,
    keep_total_batch: bool = False,
) -> Iterator[TrialConfig]:
    def list_values(key: str, baseline_value: Any, default_range: Sequence[Any]) -> list[Any]:
        values = [baseline_value, *(default_range if key in tuner_config.auto_keys else ())]
        return tuner_config.values_per_key.get(key, list(dict.fromkeys(values)))

    extra_axes = {
        key: values for key, values in tuner_config.values_per_key.items() if key not in TUNER_KEYS
    }
    worker_range = _list_process_counts(limits.max_worker_count)
    server_range = _list_process_counts(limits.max_server_count)
    axes = {
        "mode": _list_strategies(tuner_config, baseline),
        "workers": list_values("workers", baseline.worker_count, worker_range),
        "servers": list_values("servers", baseline.server_count, server_range),
        "wire_dtype": list_values("wire_dtype", baseline.wire_dtype, _DEFAULT_RANGES["wire_dtype"]),
        **extra_axes,
    }
    batch_sizes_per_worker_count = {
        worker_count: _list_batch_sizes(tuner_config, baseline, worker_count, keep_total_batch)
        for worker_count in axes["workers"]
    }
    _validate_space_size(axes | {"batch_size": max(batch_sizes_per_worker_count.values(), key=len)})
    for point in itertools.product(*axes.values()):
        strategy, worker_count, server_count, wire_dtype, *extra_values = point
        extra_values_json = json.dumps(dict(zip(extra_axes, extra_values, strict=True)))
        for batch_size in batch_sizes_per_worker_count[worker_count]:
            yield TrialConfig(
                strategy, worker_count, server_count, batch_size, wire_dtype, extra_values_json
            )


def _validate_space_size(axes: Mapping[str, Sequence[Any]]) -> None:
    if (space_size := math.prod(map(len, axes.values()))) > _MAX_SPACE_SIZE:
        raise ValueError(
            f"the search space has {space_size:,} configurations, and the limit is "
            f"{_MAX_SPACE_SIZE:,}"
        )


def _list_process_counts(max_count: int) -> list[int]:
    return [*(2**exponent for exponent in range(max_count.bit_length())), max_count]


def _list_strategies(tuner_config: TunerConfig, baseline: TrialConfig) -> list[str | None]:
    values_per_key = tuner_config.values_per_key
    modes = values_per_key.get("mode")
    if modes is None and "mode" in tuner_config.auto_keys:
        modes = _DEFAULT_RANGES["mode"]
    if modes is None:  # A list of a mode's parameters implies that mode.
        modes = [mode for mode, key in PARAMETER_KEY_PER_MODE.items() if key in values_per_key]
    strategies: list[str | None] = []
    for mode in modes:
        key = PARAMETER_KEY_PER_MODE.get(mode, "")
        from_baseline = [baseline.strategy] if baseline.strategy and mode == baseline.mode else []
        if key in values_per_key:
            strategies += [f"{mode}:{value}".lower() for value in values_per_key[key]]
        elif key in tuner_config.auto_keys:
            strategies += [*from_baseline, *(f"{mode}:{value}" for value in _DEFAULT_RANGES[key])]
        else:
            strategies += from_baseline or [format_strategy(parse_strategy(mode))]
    return strategies or [baseline.strategy]


def _list_batch_sizes(
    tuner_config: TunerConfig, baseline: TrialConfig, worker_count: int, keep_total_batch: bool
) -> list[Any]:
    """Return the batch sizes per worker, or `[None]` if the batch size is not tuned."""
    options, sizes = tuner_config.options, tuner_config.values_per_key.get("batch_size")
    if total_sizes := tuner_config.values_per_key.get("train_batch_size"):
        quotients = [total // worker_count for total in total_sizes if total % worker_count == 0]
        sizes = [size for size in quotients if sizes is None or size in sizes]
    elif sizes is None:
        if baseline.batch_size is None:
            return [None]
        sizes = [baseline.batch_size]
        if keep_total_batch:
            sizes.append(max(1, baseline.batch_size * baseline.worker_count // worker_count))
        elif tuner_config.auto_keys & {"batch_size", "train_batch_size"}:
            sizes = _list_default_batch_sizes(baseline.batch_size, options)
    return [
        size
        for size in sizes
        if (options.min_train_micro_batch_size_per_gpu or 1) <= size
        and size <= (options.max_train_micro_batch_size_per_gpu or size)
        and options.min_train_batch_size <= size * worker_count
        and size * worker_count <= (options.max_train_batch_size or math.inf)
    ]


def _list_default_batch_sizes(baseline_size: int, options: AutotuningOptions) -> list[int]:
    """Return a geometric series of ratio 2 around `baseline_size`, adjusted to the bounds."""
    size_count = options.num_tuning_micro_batch_sizes
    lower_bound = options.min_train_micro_batch_size_per_gpu or 1
    upper_bound = min(
        options.max_train_micro_batch_size_per_gpu or 2**31 - 1,
        options.max_train_batch_size or 2**31 - 1,
    )
    range_ratio = 2 ** min(size_count - 1, 31)
    centered_min_size = baseline_size / 2 ** min((size_count - 1) // 2, 31)
    min_size = max(lower_bound, min(centered_min_size, upper_bound / range_ratio))
    max_size = max(min_size, min(min_size * range_ratio, upper_bound))
    sizes = np.geomspace(min_size, max_size, min(size_count, _MAX_SPACE_SIZE))
    return sorted({round(size) for size in sizes})


def _has_same_updates(config: TrialConfig, baseline: TrialConfig, profile: ScriptProfile) -> bool:
    """In sync, N workers with batch size b equal one with N x b, for any number of servers."""
    baseline_values, neutral_keys = baseline.to_config_values(), {"servers"}
    if baseline.mode == "sync" and profile.uses_job_batches:
        neutral_keys |= {"workers", "batch_size"}
    for key, value in config.to_config_values().items():
        if key in neutral_keys or key.startswith(_PERFORMANCE_KEY_PREFIXES):
            continue
        section, _, name = key.partition(".")
        if section in STRATEGY_SECTIONS:
            baseline_value = profile.strategy[section].get(name)
        else:
            baseline_value = baseline_values.get(key)
        if value != baseline_value:
            return False
    return True
