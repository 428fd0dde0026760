"""Run a search's trials as parallel jobs, reusing the results in the trial log."""

import contextlib
import dataclasses
import json
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from psstrategy.autotune.commands import format_command, write_trial_files
from psstrategy.autotune.config import TunerConfig
from psstrategy.autotune.resources import ResourceManager
from psstrategy.autotune.script_profile import ScriptProfile
from psstrategy.autotune.summary import build_trial_metrics, format_progress_line
from psstrategy.autotune.trial import Trial, TrialRequest
from psstrategy.autotune.trial_config import TrialConfig
from psstrategy.autotune.trial_job import TrialJobResult, run_trial_job
from psstrategy.autotune.trial_log import TrialLog
from psstrategy.autotune.workspace import TrialWorkspace
from psstrategy.launch import JobSpec, job_spec
from psstrategy.launch.hostfile import Resources

# So long that a trial makes no periodic checkpoint.
_CHECKPOINT_INTERVAL_SECONDS = 1e6


class JobTrialRunner:
    """A `TrialRunner` that starts real jobs. `spec` is the job of the user's command."""

    def __init__(
        self,
        spec: JobSpec,
        tuner_config: TunerConfig,
        resources: ResourceManager,
        trial_log: TrialLog,
        workspace: TrialWorkspace,
        print_message: Callable[[str], None],
    ) -> None:
        self._spec, self._tuner_config, self._resources = spec, tuner_config, resources
        self._trial_log, self._workspace, self._print_message = trial_log, workspace, print_message
        self._script_profile: ScriptProfile | None = None
        self._needs_checkpoints = False
        self._cancel_event = threading.Event()

    def count_parallel_trials(self, configs: Sequence[TrialConfig]) -> int:
        # Fixed ports would conflict, and Ray allows one connection per process, which a job closes.
        if self._spec.port is not None or self._spec.ray is not None:
            return 1
        return len(self._allocate_slots(configs[: self._tuner_config.options.max_parallel_trials]))

    def run_trials(self, requests: Sequence[TrialRequest]) -> list[Trial]:
        allocations = [self._resources.nodes if self._spec.hosts else {}] * len(requests)
        if self._spec.hosts and len(requests) > 1:
            allocations = self._allocate_slots([request.config for request in requests])
        is_resumed = all(self._trial_log.has_resumed_trial(request.config) for request in requests)
        with (
            contextlib.nullcontext() if is_resumed else self._workspace.enter_directory(),
            ThreadPoolExecutor(len(requests)) as executor,
        ):
            try:
                other_trials = executor.map(self._resume_or_run, requests[1:], allocations[1:])
                # The first trial runs on this thread, since only the main thread handles signals.
                return [self._resume_or_run(requests[0], allocations[0]), *other_trials]
            except BaseException:
                self._cancel_event.set()
                raise

    def _allocate_slots(self, configs: Sequence[TrialConfig]) -> list[Resources]:
        # A hostfile's slots are for workers. Without one they are cores, which servers use too.
        counts_servers = self._spec.hosts is None
        return self._resources.allocate_slots(
            [config.worker_count + config.server_count * counts_servers for config in configs]
        )

    def _resume_or_run(self, request: TrialRequest, hosts: Resources) -> Trial:
        if not (trial := self._trial_log.pop_resumed_trial(request.config)):
            trial = self._run_with_checkpoint_retry(request, hosts)
            self._trial_log.append_trial(request.config, trial)
        self._script_profile = self._script_profile or trial.script_profile
        self._print_message(format_progress_line(trial, request.target or trial.target))
        return trial

    def _run_with_checkpoint_retry(self, request: TrialRequest, hosts: Resources) -> Trial:
        """Repeat a trial with a scratch checkpoint directory if it exits with an error without one.

        It is not the default, because a job with a checkpoint directory saves its model on exit.
        """
        use_checkpoints = self._needs_checkpoints
        result = self._run_job(request, hosts, use_checkpoints)
        if result.has_error_exit and not use_checkpoints:
            result = self._run_job(request, hosts, use_checkpoints=True)
            if not result.has_error_exit:
                self._needs_checkpoints = True
        return result.trial

    def _run_job(
        self, request: TrialRequest, hosts: Resources, use_checkpoints: bool
    ) -> TrialJobResult:
        directory, config_path = self._trial_log.create_trial_directory()
        # Ray uploads the working directory except what git ignores. This keeps the trials' records
        # out of the upload of the job that follows the search.
        (directory / ".gitignore").write_text("*\n")
        # The script gets the path as the user wrote it. If relative, it is in the workspace.
        script_config_path = self._resources.exps_dir / config_path.name
        script_config_path.parent.mkdir(parents=True, exist_ok=True)
        args = write_trial_files(
            self._resources,
            self._tuner_config,
            request.config,
            self._script_profile,
            strategy_path=directory / "strategy.toml",
            config_path=script_config_path,
            dump_directory=directory / "dumps",
        )
        args.run_dir, args.max_restarts, args.metrics_port = str(directory), 0, None
        args.checkpoint_dir = str(directory / "scratch") if use_checkpoints else None
        args.checkpoint_every = _CHECKPOINT_INTERVAL_SECONDS if use_checkpoints else None
        args.no_checkpoint = not use_checkpoints
        if hosts:
            args.advertise = [entry for entry in args.advertise if entry.split("=")[0] in hosts]
        (directory / "cmd.txt").write_text(format_command(args) + "\n", encoding="utf-8")
        for path in (config_path, directory / "ds_config.json"):
            path.write_bytes(script_config_path.read_bytes())
        args.user_script, *args.user_args = map(
            self._workspace.redirect_argument, [args.user_script, *args.user_args]
        )
        result = run_trial_job(
            job_spec(args, hosts), request, self._tuner_config.options, self._cancel_event
        )
        trial = dataclasses.replace(result.trial, directory=str(directory))
        metrics = build_trial_metrics(trial, request.target or trial.target)
        (directory / "metrics.json").write_text(json.dumps(metrics, indent=2) + "\n")
        return result._replace(trial=trial)
