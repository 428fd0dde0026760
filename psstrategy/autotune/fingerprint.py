"""The hash that identifies a search. A trial log is resumed only if it has the same one."""

import dataclasses
import hashlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from psstrategy.autotune.config import TunerConfig
from psstrategy.autotune.space import ProcessLimits
from psstrategy.launch import JobSpec

# These public options are always hashed. Any other is hashed only if it differs from its default,
# so that adding an option leaves stored fingerprints valid.
_JOB_KEYS = (
    *("script", "script_args", "workers", "servers", "strategy", "transport", "run_dir"),
    *("checkpoint_dir", "checkpoint_every", "max_restarts", "hosts", "ssh_port", "ssh_config"),
    *("python", "ray", "ray_cpus", "ray_gpus", "bind", "advertise", "port", "tls_certificate"),
    *("tls_key", "tls_authority", "allow_plaintext"),
)
_AUTOTUNING_KEYS = (
    *("enabled", "results_dir", "exps_dir", "overwrite", "metric", "start_profile_step"),
    *("end_profile_step", "tuner_type", "tuner_early_stopping", "tuner_num_trials", "fast"),
    *("min_train_batch_size", "max_train_batch_size", "min_train_micro_batch_size_per_gpu"),
    *("max_train_micro_batch_size_per_gpu", "num_tuning_micro_batch_sizes", "quality_tolerance"),
    *("baseline_seconds", "trial_time_limit", "max_parallel_trials", "arg_mappings"),
)


def compute_fingerprint(spec: JobSpec, limits: ProcessLimits, config: TunerConfig) -> str:
    """Hash every known input that affects a trial's result. The hashed text is a stored format."""
    job_record = _make_record(spec, _JOB_KEYS)
    job_record.update(run_dir=None, checkpoint_dir=None, checkpoint_every=None)
    job_record.pop("no_checkpoint", None)
    if spec.init_url:
        job_record["init_from"] = spec.init_url
    options_record = _make_record(config.options, _AUTOTUNING_KEYS) | {"overwrite": False}
    script_path = Path(spec.script)
    inputs = [
        _format_record("JobSpec", job_record),
        repr(spec.strategy and spec.strategy.to_dict()),
        repr(dict(spec.env)),
        _format_record("Limits", limits.to_record()),
        _format_record("Options", options_record),
        repr(config.document),
        repr(Path.cwd()),
        repr(os.environ.get("CPU_NUM")),
        repr(script_path.read_bytes() if script_path.is_file() else None),
    ]
    return hashlib.sha256(f"[{', '.join(inputs)}]".encode()).hexdigest()


def _make_record(options: Any, keys: Collection[str]) -> dict[str, Any]:
    record = {key: getattr(options, key) for key in keys}
    for field in dataclasses.fields(options):
        if field.repr and (value := getattr(options, field.name)) != field.default:
            record[field.name] = value
    return record


def _format_record(label: str, record: Mapping[str, Any]) -> str:
    return f"{label}({', '.join(f'{key}={value!r}' for key, value in record.items())})"
