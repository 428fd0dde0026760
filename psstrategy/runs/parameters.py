"""The sizes and settings in a run's parameters file."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from psstrategy.runs import layout
from psstrategy.runs.run import Run

# Megatron's name first, then DeepSpeed's. `Run` normalizes DeepSpeed's "seq-length".
_BATCH_SIZE_KEYS = ("global_batch_size", "train_batch_size")
_DEFAULT_WORLD_SIZE = 8
_NON_SETTING_KEYS = ("format_version", "outcome", "launches", "time_unit", "train_batch_size")
_SECONDS_PER_UNIT = {"ms": 1e-3, "s": 1.0}


def get_run_sizes(run: Run) -> dict[str, float]:
    """Return the global batch size, sequence length and world size, with 0 if not recorded."""
    parameters = run.parameters
    sizes = {
        "global_batch_size": next(
            (parameters[key] for key in _BATCH_SIZE_KEYS if parameters.get(key)), 0
        ),
        "seq_length": parameters.get("seq_length") or 0,
        "world_size": parameters.get("world_size", _DEFAULT_WORLD_SIZE) or 0,
    }
    for key, value in sizes.items():
        try:
            sizes[key] = number = float(value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not 0 <= number < math.inf:
            path = run.get_file_path(layout.PARAMETERS)
            raise ValueError(f"{path}: {key} must be a positive number, not {value!r}")
    return {key: int(value) if value % 1 == 0 else value for key, value in sizes.items()}


def get_seconds_per_time_unit(run: Run) -> float:
    """Return the unit of `iter_time`: `time_unit`, else Megatron's ms or DeepSpeed's seconds."""
    parameters = run.parameters
    unit = parameters.get("time_unit", "ms" if parameters.get(_BATCH_SIZE_KEYS[0]) else "s")
    if not isinstance(unit, str) or unit not in _SECONDS_PER_UNIT:
        path = run.get_file_path(layout.PARAMETERS)
        raise ValueError(f'{path}: time_unit must be "ms" or "s", not {unit!r}')
    return _SECONDS_PER_UNIT[unit]


def find_setting_differences(base: Run, test: Run) -> dict[str, tuple[Any, Any]]:
    """Return (base value, test value) for each setting that both runs have and that differs."""
    base_settings, test_settings = _get_settings(base), _get_settings(test)
    return {
        key: (value, test_settings[key])
        for key, value in base_settings.items()
        if test_settings.get(key, value) != value
    }


def _get_settings(run: Run) -> dict[str, Any]:
    settings = {key: value for key, value in run.parameters.items() if key not in _NON_SETTING_KEYS}
    flat_settings = dict(_flatten(settings)) | get_run_sizes(run)
    if run.is_native:
        # These duplicate "mode" and "workers".
        flat_settings.pop("strategy.mode", None)
        del flat_settings["world_size"]
    return flat_settings


def _flatten(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif not isinstance(value, float) or math.isfinite(value):
            yield prefix + key, value
