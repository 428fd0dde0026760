"""The report's Plotly figures. Each run has the same color in all of them."""

import html
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from psstrategy.runs import layout
from psstrategy.runs.report import series
from psstrategy.runs.report.series import SpeedupCurve
from psstrategy.runs.run import Run

# The Okabe-Ito palette, which color-blind readers can distinguish.
RUN_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
FAULT_EVENTS = (
    *("worker_lost", "worker_given_up", "server_lost", "host_lost"),
    *("checkpoint_failed", "checkpoint_damaged", "failed"),
)

_RECOVERY_EVENTS = ("restored", "worker_replaced", "server_replaced", "job_restarted")
_PHASE_COLORS = ("#f0c75e", "#3f8f7b", "#7a8fc9", "#c4c9d0")
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash")
MAX_METRICS = 24
_MAX_EVENT_MARKERS = 200
_MIN_LOG_SCALE_RATIO = 100
_TIME_AXIS_TITLE = "seconds of training"
_AXIS_STYLE = {
    "gridcolor": "#e8ebef",
    "zeroline": False,
    "automargin": True,
    "exponentformat": "SI",
}


class Chart(NamedTuple):
    title: str
    figure: go.Figure
    caption: str = ""


class _StyledRun(NamedTuple):
    label: str
    color: str
    run: Run


def build_charts(runs: Mapping[str, Run], speedups: Sequence[SpeedupCurve]) -> list[Chart]:
    """Return every chart for which `runs`, keyed by label, have data."""
    styled_runs = [
        _StyledRun(_escape_label(label), color, run)
        for (label, run), color in zip(runs.items(), cycle(RUN_COLORS))
    ]
    native_runs = [styled for styled in styled_runs if styled.run.is_native]
    charts = []
    if len(native_runs) < len(styled_runs):
        charts += [
            _plot_loss("Loss by step", styled_runs, "step", "step"),
            _plot_step_time(styled_runs),
        ]
    charts += [
        _plot_loss("Loss by samples", native_runs, "samples", "samples"),
        _add_event_markers(
            _plot_loss("Loss by time", native_runs, "elapsed", _TIME_AXIS_TITLE), native_runs
        ),
        _add_event_markers(_plot_throughput(native_runs), native_runs),
        _plot_phase_percentages(native_runs),
        _plot_staleness(native_runs),
        _plot_speedup(speedups),
        _plot_per_server("Rows per server", native_runs, "rows", 1, "rows"),
        _plot_per_server("Memory per server", native_runs, "memory_bytes", layout.MEGABYTE, "MB"),
        _plot_peak_memory(styled_runs),
        *_plot_logged_metrics(native_runs),
    ]
    return [chart for chart in charts if any(len(trace.x) for trace in chart.figure.data)]


def list_metric_names(runs: Iterable[Run]) -> list[str]:
    """Return the names that `runs` logged, in order of first use."""
    return list(dict.fromkeys(name for run in runs for name in run.metrics["name"].unique()))


def _escape_label(text: str) -> str:
    """Escape HTML, because Plotly renders tags in a label as links and styles."""
    return html.escape(text, quote=False)


def _create_figure(x_title: str, y_title: str, **layout_overrides: Any) -> go.Figure:
    figure = go.Figure(
        layout={
            "template": "none",
            "height": 300,
            "margin": {"l": 56, "r": 12, "t": 28, "b": 44},
            "font": {"family": "system-ui, sans-serif", "size": 12, "color": "#3c4450"},
            "showlegend": True,
            "legend": {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom"},
            "hoverlabel": {"namelength": -1},
            "xaxis": _AXIS_STYLE | {"title": {"text": x_title}},
            "yaxis": _AXIS_STYLE | {"title": {"text": y_title, "standoff": 8}},
        }
    )
    return figure.update_layout(layout_overrides)


def _add_line(
    figure: go.Figure, x: Any, y: Any, name: str, color: str, dash: str = "solid"
) -> None:
    mode = "lines" if len(x) > 20 else "lines+markers"
    line = {"color": color, "dash": dash, "width": 2}
    figure.add_scatter(x=x, y=y, name=name, legendgroup=name, mode=mode, line=line)


def _plot_loss(title: str, styled_runs: Sequence[_StyledRun], axis: str, axis_title: str) -> Chart:
    figure = _create_figure(axis_title, "loss")
    bands = [series.compute_loss_bands(styled.run) for styled in styled_runs]
    for styled, band in zip(styled_runs, bands, strict=True):
        figure.add_scatter(
            x=np.append(band[axis], band[axis][::-1]),
            y=np.append(band["high"], band["low"][::-1]),
            mode="none",
            fill="toself",
            fillcolor=styled.color,
            opacity=0.12,
            hoverinfo="skip",
            legendgroup=styled.label,
            showlegend=False,
        )
    for styled, band in zip(styled_runs, bands, strict=True):
        _add_line(figure, band[axis], band["loss"], styled.label, styled.color)
    means = np.concatenate([[], *(band["loss"] for band in bands)])
    if len(means) and 0 < means.min() < means.max() / _MIN_LOG_SCALE_RATIO:
        figure.update_yaxes(type="log", exponentformat="power")
    return Chart(title, figure, "The band spans the minimum and maximum loss of the steps.")


def _plot_throughput(styled_runs: Sequence[_StyledRun]) -> Chart:
    figure = _create_figure(_TIME_AXIS_TITLE, "samples per second", yaxis_rangemode="tozero")
    for styled in styled_runs:
        _add_line(figure, *series.compute_throughput_series(styled.run), styled.label, styled.color)
    return Chart("Throughput", figure, "Steps that were rolled back are excluded.")


def _plot_step_time(styled_runs: Sequence[_StyledRun]) -> Chart:
    figure = _create_figure("step", "ms", yaxis_rangemode="tozero")
    for styled in styled_runs:
        times = series.compute_step_times(styled.run)
        _add_line(figure, times["step"], times["iter_time"], styled.label, styled.color)
    return Chart("Step time", figure)


def _add_event_markers(chart: Chart, styled_runs: Sequence[_StyledRun]) -> Chart:
    """Add a cross for each fault and a circle for each recovery along the top edge."""
    chart.figure.update_layout(yaxis2={"overlaying": "y", "range": [0, 1], "visible": False})
    for styled in styled_runs:
        events = styled.run.events
        events = events[events["kind"].isin(FAULT_EVENTS + _RECOVERY_EVENTS)].tail(
            _MAX_EVENT_MARKERS
        )
        if len(events):
            symbols = np.where(events["kind"].isin(_RECOVERY_EVENTS), "circle-open", "x")
            chart.figure.add_scatter(
                x=events["elapsed"],
                y=[0.96] * len(events),
                yaxis="y2",
                name="faults and recoveries",
                mode="markers",
                marker={"symbol": symbols, "color": styled.color, "size": 10},
                hovertext=[_escape_label(str(message)[:120]) for message in events["message"]],
                hoverinfo="text",
            )
    return chart


def _plot_phase_percentages(styled_runs: Sequence[_StyledRun]) -> Chart:
    figure = _create_figure(
        "% of the worker's time", "", barmode="stack", legend_traceorder="normal"
    )
    run_percentages = [
        series.compute_phase_percentages(styled.run).rename(
            index=lambda rank, styled=styled: f"{styled.label}, worker {rank}"
        )
        for styled in styled_runs
    ]
    if run_percentages and len(percentages := pd.concat(run_percentages)):
        for phase, color in zip(layout.PHASES, _PHASE_COLORS, strict=True):
            y = list(percentages.index)
            figure.add_bar(
                x=percentages[phase], y=y, name=phase, orientation="h", marker_color=color
            )
        figure.update_layout(
            height=max(300, 80 + 18 * len(percentages)), yaxis_autorange="reversed"
        )
    return Chart("Worker time by phase", figure)


def _plot_staleness(styled_runs: Sequence[_StyledRun]) -> Chart:
    figure = _create_figure("staleness", "% of steps")
    for styled, (x, y) in zip(
        styled_runs,
        series.compute_staleness_histograms([styled.run for styled in styled_runs]),
        strict=True,
    ):
        figure.add_bar(x=x, y=y, name=styled.label, marker_color=styled.color)
    if all(max(trace.x, default=0) < 10 for trace in figure.data):
        figure.update_xaxes(dtick=1, range=[-0.6, 9.6])
    return Chart("Staleness", figure, "Other updates applied between a step's pull and its push.")


def _plot_speedup(curves: Sequence[SpeedupCurve]) -> Chart:
    figure = _create_figure("workers", "steady-state throughput", yaxis_rangemode="tozero")
    for curve, color in zip(curves, cycle(reversed(RUN_COLORS))):
        name = _escape_label(curve.name)
        style = {"legendgroup": name, "marker": {"color": color, "size": 9}}
        figure.add_scatter(
            x=curve.worker_counts,
            y=curve.predicted_throughput,
            name=name,
            mode="lines",
            hovertext=[
                f"{speedup:.2f} times one worker"
                for speedup in curve.predicted_throughput / curve.predicted_throughput[0]
            ],
            **style,
        )
        figure.add_scatter(
            x=curve.measured_worker_counts,
            y=curve.measured_throughput,
            name=f"{name}, measured",
            mode="markers",
            showlegend=False,
            **style,
        )
    caption = "Samples per second of steady steps only. Lines are fitted, points are measured."
    if any(len(curve.measured_throughput) < 3 for curve in curves):
        caption += " With fewer than three worker counts, the priors dominate a line: add runs."
    return Chart("Speed-up", figure, caption)


def _plot_per_server(
    title: str, styled_runs: Sequence[_StyledRun], column: str, unit: int, y_title: str
) -> Chart:
    figure = _create_figure(_TIME_AXIS_TITLE, y_title, yaxis_rangemode="tozero")
    for styled in styled_runs:
        for (index, samples), dash in zip(styled.run.servers.groupby("index"), cycle(_DASHES)):
            samples, name = series.downsample(samples), f"{styled.label}, server {index}"
            _add_line(figure, samples["elapsed"], samples[column] / unit, name, styled.color, dash)
    return Chart(title, figure)


def _plot_peak_memory(styled_runs: Sequence[_StyledRun]) -> Chart:
    figure = _create_figure("", "MB")
    for styled in styled_runs:
        if styled.run.get_file_path(layout.MEMORY).exists():
            memory = styled.run.memory
            names = [layout.format_rank(rank, styled.run.is_native) for rank in memory["rank_id"]]
            figure.add_bar(
                x=names, y=memory["memory"], name=styled.label, marker_color=styled.color
            )
    return Chart("Peak memory", figure)


def _plot_logged_metrics(styled_runs: Sequence[_StyledRun]) -> Iterator[Chart]:
    names = list_metric_names(styled.run for styled in styled_runs)
    caption = "From job.log, averaged over the workers that logged at a step."
    if len(names) > MAX_METRICS:
        caption += f" Only the first {MAX_METRICS} of {len(names)} names have a chart."
    for name in names[:MAX_METRICS]:
        figure = _create_figure("samples", _escape_label(name), xaxis_rangemode="tozero")
        for styled in styled_runs:
            metrics, steps = styled.run.metrics, styled.run.steps
            values = (
                metrics[metrics["name"] == name].groupby("step", as_index=False)["value"].mean()
            )
            values = values.groupby(series.assign_buckets(len(values))).mean()
            samples_by_step = np.append(0, steps["step"]), np.append(0, steps["samples"])
            samples = np.interp(values["step"].to_numpy(float), *samples_by_step)
            _add_line(figure, samples, values["value"], styled.label, styled.color)
        yield Chart(name, figure, caption)
