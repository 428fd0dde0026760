"""Human-readable forms of quantities and states."""

import signal

from psstrategy.launch.spec import JobStatus


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.3g} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def format_bytes(size_bytes: float) -> str:
    return f"{size_bytes / 1e6:,.1f} MB" if size_bytes < 1e9 else f"{size_bytes / 1e9:,.2f} GB"


def describe_exit_code(exit_code: int) -> str:
    """A predicate for a sentence about the process. A negative `exit_code` is a signal."""
    if exit_code >= 0:
        return f"exited with status {exit_code}"
    signal_names = {member.value: member.name for member in signal.Signals}
    return f"was killed by {signal_names.get(-exit_code, f'signal {-exit_code}')}"


def format_progress(status: JobStatus) -> str:
    parts = [f"step {status['step']:,}"]
    if (fraction := status.get("fraction_done")) is not None:
        seconds_left = status.get("seconds_left")
        time_left = f", {format_duration(seconds_left)} left" if seconds_left else ""
        parts[0] += f" ({fraction:.0%}{time_left})"
    if status["loss"] is not None:
        parts.append(f"loss {status['loss']:.5g}")
    if status["samples_per_second"]:
        parts.append(f"{status['samples_per_second']:,.0f} samples/s")
    if status["state"] == "recovering":
        parts.append("recovering")
    return ", ".join(parts)
