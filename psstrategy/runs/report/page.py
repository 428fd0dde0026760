"""Renders the charts, verdicts and tables as one HTML page with no external resources."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from importlib.resources import files
from itertools import cycle
from typing import Any

import jinja2
import numpy as np
from plotly.offline import get_plotlyjs

from psstrategy.runs import layout
from psstrategy.runs.curve import select_steps_with_loss
from psstrategy.runs.report.charts import (
    FAULT_EVENTS,
    MAX_METRICS,
    RUN_COLORS,
    build_charts,
    list_metric_names,
)
from psstrategy.runs.report.series import SpeedupCurve
from psstrategy.runs.run import Run
from psstrategy.runs.verdict import Comparison

_MAX_EVENTS = 500
_FINAL_LOSS_DIVISOR = 20  # The final loss is the mean over the last 1/20 of the steps.


def render_page(
    runs: Sequence[Run],
    comparison: Comparison | None = None,
    speedups: Sequence[SpeedupCurve] = (),
) -> str:
    """Return the HTML. `comparison` has `runs[0]` as its base and `runs[1]` as its test run."""
    run_per_label = _label_runs(runs)
    charts = build_charts(run_per_label, speedups)
    template = files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["json"] = lambda value: json.dumps(value, ensure_ascii=False)
    return environment.from_string(template).render(
        labels=list(run_per_label),
        runs=[
            {"label": label, "color": color} | _summarize_run(run)
            for (label, run), color in zip(run_per_label.items(), cycle(RUN_COLORS))
        ],
        metric_names=list_metric_names(runs)[:MAX_METRICS],
        comparison=comparison,
        charts=charts,
        figures=[json.loads(chart.figure.to_json()) for chart in charts],
        tables=[
            (label, row) for label, run in run_per_label.items() for row in run.tables.itertuples()
        ],
        events=_summarize_events(run_per_label),
        fault_events=FAULT_EVENTS,
        plotly=get_plotlyjs(),
    )


def _label_runs(runs: Sequence[Run]) -> dict[str, Run]:
    name_counts = Counter(run.name for run in runs)
    return {
        run.name if name_counts[run.name] == 1 else f"{run.name} ({number})": run
        for number, run in enumerate(runs, 1)
    }


def _summarize_run(run: Run) -> dict[str, Any]:
    steps, losses = run.steps, select_steps_with_loss(run.steps)
    cells, warnings = {"Steps": f"{steps['step'].iloc[-1]:,}" if len(steps) else "0"}, []
    is_finite = np.isfinite(losses["loss"])
    if len(losses):
        final_loss = (
            losses["loss"].tail(max(len(losses) // _FINAL_LOSS_DIVISOR, 1)).mean(skipna=False)
        )
        cells["Final loss"] = f"{final_loss:.5g}"
    if not is_finite.all():
        first_step = losses["step"][~is_finite].iloc[0]
        warnings.append(
            f"has {(~is_finite).sum():,} losses that are not finite, from step {first_step}"
        )
    if run.incomplete_reason:
        warnings.append(run.incomplete_reason)
    if run.is_native:
        for key in ("outcome", "mode", "workers", "servers"):
            cells[key.title()] = run.parameters.get(key) or ""
        if len(steps := steps.dropna(subset="samples")) and (seconds := steps["elapsed"].max()):
            cells["Samples"] = f"{steps['samples'].iloc[-1]:,.0f}"
            cells["Seconds"] = f"{seconds:,.1f}"
            cells["Samples/s"] = f"{run.samples_per_second:,.0f}" if run.samples_per_second else ""
    if not run.get_file_path(layout.MEMORY).exists():
        warnings.append("has no memory file")
    return {"cells": cells, "metrics": run.final_metrics, "warnings": warnings}


def _summarize_events(runs: Mapping[str, Run]) -> list[dict[str, Any]]:
    """Return each run's latest events. Checkpoints are frequent, so they are only counted."""
    summaries = []
    for label, run in runs.items():
        is_checkpoint = run.events["kind"] == "checkpoint"
        listed_events = run.events[~is_checkpoint]
        if run.is_native:
            summaries.append(
                {
                    "label": label,
                    "rows": list(listed_events.tail(_MAX_EVENTS).itertuples()),
                    "omitted_count": max(len(listed_events) - _MAX_EVENTS, 0),
                    "fault_count": int(listed_events["kind"].isin(FAULT_EVENTS).sum()),
                    "checkpoint_count": int(is_checkpoint.sum()),
                }
            )
    return summaries
