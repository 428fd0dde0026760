"""Format the results of trials and searches."""

import math
from pathlib import Path
from typing import Any

from psstrategy.autotune.confirmation import Candidate
from psstrategy.autotune.quality_target import QualityTarget
from psstrategy.autotune.search import SearchResult
from psstrategy.autotune.trial import Trial
from psstrategy.launch.reporting.formatting import format_count, format_duration

_LABEL_PER_STATE = {"passed": "", "behind": "stopped early"}


def build_trial_metrics(trial: Trial, target: QualityTarget | None) -> dict[str, Any]:
    """Return the content of metrics.json."""
    has_time_to_loss = target is not None and target.metric == "time_to_loss"
    return {
        "setting": trial.config.to_config_values(),
        "state": trial.state,
        "cause": trial.cause,
        "time_to_loss": trial.cost if has_time_to_loss else None,
        **({target.metric: trial.cost} if target and target.score else {}),
        "throughput": trial.throughput,
        "latency": trial.latency,
        "loss": trial.loss,
        "samples": trial.sample_count,
        "logged": {
            name: value for name, value in trial.logged_metrics.items() if math.isfinite(value)
        },
        "wall_seconds": trial.wall_seconds,
    }


def format_progress_line(trial: Trial, target: QualityTarget | None) -> str:
    cost = _format_cost(trial.cost, target) if target and trial.cost else ""
    result = ", ".join(filter(None, [cost, _format_state(trial)]))
    return f"{Path(trial.directory).name}: {trial.config}: {result}"


def format_summary(result: SearchResult, command: str) -> str:
    confirmation, target = result.confirmation, result.target
    candidate_per_config = {
        candidate.first_trial.config: candidate
        for candidate in [confirmation.baseline, *confirmation.candidates]
    }
    candidates = [
        candidate_per_config.get(trial.config) or Candidate(trial) for trial in result.trials
    ]
    candidates.sort(key=lambda candidate: _get_sort_key(candidate, result))
    trials = [trial for candidate in candidates for trial in candidate.trials]
    lines = [f"Target: the baseline's loss of {target.loss:.4g}."] if target.loss else []
    if score := target.score:
        lines = [f"Target: {score.name} of {score.value:.4g}, from the baseline."]
    lines += [f"Note: {note}." for note in result.notes]
    lines += ["", *_format_table(candidates, result), ""]
    lines += [
        f"Tried {len(candidates):,} of {format_count(result.space_size, 'configuration')} in "
        f"{format_count(len(trials), 'run')}, "
        f"which took {format_duration(sum(trial.wall_seconds for trial in trials))}.",
        *_format_conclusion(result),
        "",
        command,
    ]
    return "\n".join(lines).lstrip() + "\n"


def _format_conclusion(result: SearchResult) -> list[str]:
    confirmation = result.confirmation
    baseline, best = confirmation.baseline, confirmation.best
    if best is None:
        noise = f" of about {confirmation.noise:.0%}" if baseline.repeats else ""
        return [f"Nothing beats the baseline beyond noise{noise}. Keep: {result.best}."]
    lines = [
        f"Best: {result.best}.",
        f"By {_format_metric(result.target)} it is {baseline.mean_cost / best.mean_cost:.2f} times "
        f"as fast as the baseline, with runs that differ by about {confirmation.noise:.0%}.",
    ]
    epoch_time_ratio = (baseline.first_trial.throughput or 1) / (best.repeats[-1].throughput or 1)
    if result.target.metric != "throughput" and epoch_time_ratio > 1:
        lines.append(
            f"Each epoch takes {epoch_time_ratio:.2f} times as long, so the gain requires fewer "
            "epochs."
        )
    return lines


def _get_sort_key(candidate: Candidate, result: SearchResult) -> tuple[bool, bool, float, float]:
    trial = candidate.first_trial
    is_rejected = candidate is not result.confirmation.baseline and bool(
        candidate.failed_repeat or not trial.is_ranked
    )
    cost = candidate.mean_cost if candidate.log_costs and not is_rejected else math.inf
    return trial.config != result.best, is_rejected, cost, -(trial.throughput or 0)


def _format_table(candidates: list[Candidate], result: SearchResult) -> list[str]:
    target, baseline = result.target, result.confirmation.baseline
    metric = _format_metric(target)
    quality_name = target.score.name if target.score else "loss"
    rows = [["#", "configuration", metric, "gain", "samples/s", quality_name, "runs", "trial", ""]]
    for rank, candidate in enumerate(candidates, start=1):
        trial = candidate.failed_repeat or candidate.trials[-1]
        if candidate is baseline:
            trial = candidate.first_trial
        quality = trial.logged_metrics.get(quality_name) if target.score else trial.loss
        has_final_quality = trial.state in ("passed", "worse") and quality is not None
        rows.append(
            [
                str(rank),
                str(trial.config),
                _format_cost(candidate.mean_cost, target) if candidate.log_costs else "-",
                f"{baseline.mean_cost / candidate.mean_cost:.2f}x" if candidate.log_costs else "-",
                f"{trial.throughput:,.0f}" if trial.throughput else "-",
                f"{quality:.4g}" if has_final_quality else "-",
                str(len(candidate.trials)),
                Path(trial.directory).name,
                "baseline" if candidate is baseline else _format_state(trial),
            ]
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in rows]


def _format_metric(target: QualityTarget) -> str:
    return target.metric.replace("_", " ", 2)


def _format_cost(cost: float, target: QualityTarget) -> str:
    return f"{1 / cost:,.0f}/s" if target.metric == "throughput" else format_duration(cost)


def _format_state(trial: Trial) -> str:
    return _LABEL_PER_STATE.get(trial.state, f"{trial.state}: {' '.join(trial.cause.split())}")
