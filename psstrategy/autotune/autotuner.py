"""The autotuner's interface for `psstrategy run --autotuning` and for Python callers."""

import argparse
import contextlib
import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from psstrategy.autotune.commands import format_command, write_trial_files
from psstrategy.autotune.config import TUNER_KEYS, is_builtin_key, load_config
from psstrategy.autotune.fingerprint import compute_fingerprint
from psstrategy.autotune.resources import ResourceManager
from psstrategy.autotune.runner import JobTrialRunner
from psstrategy.autotune.script_flags import get_flag_value
from psstrategy.autotune.search import SearchResult, run_search
from psstrategy.autotune.space import ProcessLimits, validate_listed_values
from psstrategy.autotune.summary import format_summary
from psstrategy.autotune.trial_config import TrialConfig
from psstrategy.autotune.trial_log import (
    BEST_COMMAND_FILE,
    BEST_CONFIG_FILE,
    BEST_STRATEGY_FILE,
    SUMMARY_FILE,
    TrialLog,
)
from psstrategy.autotune.workspace import TrialWorkspace
from psstrategy.launch import JobSpec, Outcome, job_spec, run_job
from psstrategy.launch.reporting.formatting import format_count
from psstrategy.usage import count_usable_cores


class Autotuner:
    """Tunes the command in `args`, a result of `parse_args`. The constructor writes nothing.

    `active_resources` is `{host: [slots]}`, or None for this machine's cores or for Ray.
    """

    def __init__(
        self, args: argparse.Namespace, active_resources: Mapping[str, Sequence[int]] | None
    ) -> None:
        self.args, self.config = args, load_config(args)
        self._has_hosts = bool(active_resources)
        hosts = active_resources or {"localhost": range(_count_default_slots(args))}
        options, slot_counts = self.config.options, [len(slots) for slots in hosts.values()]
        self.exp_num_nodes = args.num_nodes if args.num_nodes > 0 else len(hosts)
        self.exp_num_gpus = args.num_gpus if args.num_gpus > 0 else min(slot_counts)
        self.rm = ResourceManager(
            args,
            dict(list(hosts.items())[: self.exp_num_nodes]),
            args.num_gpus if args.num_gpus > 0 else max(slot_counts),
            options.results_dir,
            options.exps_dir,
            options.arg_mappings,
        )
        self.results_dir, self.exps_dir = self.rm.results_dir, self.rm.exps_dir
        self.summary = ""
        self._best_args: argparse.Namespace | None = None

    def tune(self) -> SearchResult:
        """Run the search and write the result files. Raise `JobError` if no trial succeeds."""
        options, spec = self.config.options, self._make_job_spec(self.args)
        if not options.enabled:
            raise ValueError('the config has "enabled": false; change it, or omit --autotuning')
        if not Path(spec.script).exists():
            raise ValueError(f"there is no script {spec.script}: launcher options come before it")
        limits = self._get_process_limits()
        validate_listed_values(self.config, limits)
        fingerprint = compute_fingerprint(spec, limits, self.config)
        workspace = TrialWorkspace(spec, self.results_dir, options.shared_paths)
        trial_log = TrialLog(
            self.results_dir, self.exps_dir, fingerprint, resume=not options.overwrite
        )
        with contextlib.closing(trial_log), contextlib.closing(workspace):
            if trial_log.resumed_trial_count:
                self._print_message(
                    f"reusing {format_count(trial_log.resumed_trial_count, 'trial')} in "
                    f'{self.results_dir}; set "overwrite": true to measure again'
                )
            if trial_log.archive_directory:
                self._print_message(f"moved the previous results to {trial_log.archive_directory}")
            runner = JobTrialRunner(
                spec, self.config, self.rm, trial_log, workspace, self._print_message
            )
            initial_config = self._get_initial_config(spec)
            try:
                result = run_search(
                    self.config, limits, initial_config, runner, self._print_message
                )
            except KeyboardInterrupt:
                self._print_message("interrupted; run the same command to resume the search")
                raise
            self._write_results(result)
        return result

    def get_best_job_spec(self) -> JobSpec:
        """Return the best configuration, with the command's run and checkpoint directories."""
        if self._best_args is None:
            raise ValueError("there is no best configuration yet: call tune() first")
        return self._make_job_spec(self._best_args)

    def run_after_tuning(self) -> Outcome:
        return run_job(self.get_best_job_spec(), quiet=self.args.quiet, echo=True)

    def describe_plan(self) -> str:
        """Return the text of `--dry-run`. The script's own values are unknown until it runs."""
        config, limits = self.config, self._get_process_limits()
        validate_listed_values(config, limits)
        lines = [
            f"tuning: {config.options.tuner_type} by {config.options.metric}, "
            f"at most {format_count(config.options.tuner_num_trials, 'trial')}, "
            f"into {self.results_dir}",
            f"default ranges: {', '.join(sorted(config.auto_keys & {*TUNER_KEYS})) or 'none'}; "
            f"up to {format_count(limits.max_worker_count, 'worker')} "
            f"and {format_count(limits.max_server_count, 'server')}",
        ]
        lines += [f"{key}: {json.dumps(values)}" for key, values in config.values_per_key.items()]
        return "\n".join(lines)

    def _make_job_spec(self, args: argparse.Namespace) -> JobSpec:
        return job_spec(args, self.rm.nodes if self._has_hosts else None)

    def _get_process_limits(self) -> ProcessLimits:
        default_server_count = min(max(2, len(self.rm.nodes)), self.rm.slot_count)
        return ProcessLimits(
            max_worker_count=self.args.workers or self.rm.slot_count,
            max_server_count=self.args.servers if self.args.servers > 1 else default_server_count,
            slot_count=self.rm.slot_count if self._has_hosts else None,
        )

    def _get_initial_config(self, spec: JobSpec) -> TrialConfig:
        """Return the baseline: the unchanged command, plus what the script reads from the file."""
        config, extra_values = self.config, {}
        for key, values in config.values_per_key.items():
            flag = config.get_mapped_flag(key)
            if flag and key not in TUNER_KEYS:
                flag_value = get_flag_value(spec.script_args, flag)
                for value in values:
                    if len(values) == 1 or str(value) == flag_value:
                        extra_values[key] = value
            elif config.script_flag and not is_builtin_key(key):
                extra_values[key] = values[0]
        return TrialConfig(
            worker_count=spec.workers,
            server_count=spec.servers,
            batch_size=self._get_initial_batch_size(spec),
            extra_values_json=json.dumps(extra_values),
        )

    def _get_initial_batch_size(self, spec: JobSpec) -> int | None:
        if self.args.batch_size is not None:
            return self.args.batch_size
        config = self.config
        for key, divisor in (("batch_size", 1), ("train_batch_size", spec.workers)):
            flag_value = get_flag_value(spec.script_args, config.get_mapped_flag(key) or "") or ""
            if flag_value.isdecimal():
                return max(1, int(flag_value) // divisor)
            if config.script_flag and key in config.values_per_key:
                return max(1, config.values_per_key[key][0] // divisor)
        return None

    def _write_results(self, result: SearchResult) -> None:
        self._best_args = write_trial_files(
            self.rm,
            self.config,
            result.best,
            result.script_profile,
            strategy_path=self.results_dir / BEST_STRATEGY_FILE,
            config_path=self.results_dir / BEST_CONFIG_FILE,
        )
        command = format_command(self._best_args)
        self.summary = format_summary(result, command)
        (self.results_dir / BEST_COMMAND_FILE).write_text(command + "\n", encoding="utf-8")
        (self.results_dir / SUMMARY_FILE).write_text(self.summary, encoding="utf-8")

    def _print_message(self, message: str) -> None:
        if not self.args.quiet:
            # One write call, because parallel trials print from several threads.
            sys.stderr.write(f"psstrategy: {message}\n")
            sys.stderr.flush()


def _count_default_slots(args: argparse.Namespace) -> int:
    """A Ray cluster may be shared, so there `--workers` is the limit."""
    if args.ray is not None:
        return args.workers or 1
    return count_usable_cores()
