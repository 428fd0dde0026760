"""The summary at the end of a run: throughput, time per phase, and the step-time fit."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from psstrategy.launch.reporting.formatting import format_count, format_duration
from psstrategy.launch.spec import JobStatus
from psstrategy.runs.layout import PHASES


class JobSummary:
    """Sums the workers' timing windows by node count, worker count and samples per step."""

    def __init__(self) -> None:
        self._totals_by_config: defaultdict[tuple[int, int, int], Counter[str]]
        self._totals_by_config = defaultdict(Counter)

    def add_timings(self, windows: Iterable[Mapping[str, Any]]) -> None:
        for window in windows:
            samples_per_step = (window["batch_size"] or 1) * window["fold"]
            config = max(1, window["nodes"]), max(1, window["workers"]), samples_per_step
            self._totals_by_config[config].update({key: window[key] for key in ("steps", *PHASES)})

    def format_text(self, status: JobStatus) -> str:
        rows = {"steps": f"{status['step']:,}, with {format_count(status['samples'], 'sample')}"}
        if sample_rate := status["samples_per_second"]:
            rows["steps"] += f" at {sample_rate:,.0f} samples/s"
        if status["loss"] is not None:
            rows["last loss"] = f"{status['loss']:.6g}"
        totals = sum(self._totals_by_config.values(), Counter[str]())
        if totals["steps"] and (total_seconds := sum(totals[phase] for phase in PHASES)):
            shares = ", ".join(f"{phase} {totals[phase] / total_seconds:.0%}" for phase in PHASES)
            step_duration = format_duration(total_seconds / totals["steps"])
            rows["time split"] = f"{shares} of {step_duration} per step"
            rows["fit"] = self._format_fit()
        processes = status["servers"] + status["workers"]
        if restart_count := sum(process["restarts"] for process in processes):
            rows["restarts"] = str(restart_count)
        if checkpoint := status["checkpoint"]:
            rows["checkpoint"] = f"step {checkpoint['step']:,} in {status['checkpoint_dir']}"
        rows["run directory"] = status["run_dir"]
        details = [status["mode"]] if status["mode"] else []
        details += [format_count(len(status[f"{role}s"]), role) for role in ("worker", "server")]
        duration = format_duration(status["seconds"])
        title = f"{status['state']} after {duration} ({', '.join(details)})"
        return "\n".join([title, *(f"  {label:<14} {value}" for label, value in rows.items())])

    def _format_fit(self) -> str:
        from psstrategy.goodput import FitError, TimingProfile, fit_perf_params

        profile = TimingProfile()
        try:
            for config, totals in self._totals_by_config.items():
                if totals["steps"]:
                    sync_seconds = totals["transfer"] + totals["wait"]
                    step_seconds = totals["data"] + totals["compute"] + sync_seconds
                    profile.add_optim_step(*config, step_seconds, sync_seconds, totals["steps"])
            params = fit_perf_params(*profile.timings())
        except (ValueError, FitError) as error:
            return f"none: {error}"
        fields = ", ".join(f"{name}={value:.3g}" for name, value in params._asdict().items())
        return f"PerfParams({fields})"
