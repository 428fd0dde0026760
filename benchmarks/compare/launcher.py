"""Start a system, wait for it to exit, and collect its measurements."""

import contextlib
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.compare.catalog import SystemSpec
from benchmarks.compare.isolation import isolate_command
from benchmarks.compare.task import Task

_REPOSITORY_ROOT = Path(__file__).parents[2]


@dataclass(frozen=True)
class Measurement:
    """The result of one workload in one launch. It is invalid if `error` is set."""

    system: str
    workload: str
    worker_count: int
    repeat: int
    value: float | None = None
    bytes_per_row: float | None = None
    error: str | None = None

    def to_record(self) -> dict[str, Any]:
        return {
            "system": self.system,
            "workload": self.workload,
            "workers": self.worker_count,
            "repeat": self.repeat,
            "value": self.value,
            "bytes_per_row": self.bytes_per_row,
            "error": self.error,
        }


def measure_system(
    system: SystemSpec,
    interpreter: Path,
    workload_names: list[str],
    worker_count: int,
    window_seconds: float,
    repeat: int,
) -> list[Measurement]:
    """Launch `system` once and run `workload_names` on it."""
    warmup_seconds = max(min(0.5, window_seconds), system.min_warmup_seconds)
    window_seconds = max(window_seconds, system.min_window_seconds)
    timeout_seconds = 90 + len(workload_names) * (60 + 10 * (window_seconds + warmup_seconds))
    with tempfile.TemporaryDirectory(prefix="cmp", ignore_cleanup_errors=True) as directory:
        task = Task(
            directory,
            workload_names,
            worker_count,
            window_seconds,
            warmup_seconds,
            system.options,
            launch_time=time.time(),
        )
        task.save()
        command = _build_command(system, interpreter, task)
        if system.needs_isolation:
            command = isolate_command(command, Path(directory))
        launch_error = _run_command(command, task, timeout_seconds)
        if launch_error:
            log = task.get_path("log").read_text(errors="replace")
            print(f"{system.name}: {launch_error}\n{log[-3000:]}", file=sys.stderr)
        measurements = []
        for name in workload_names:
            result: dict[str, Any] = {"error": launch_error or "no result"}
            if task.get_path(name).exists():
                result = task.wait_for_value(name)
                is_incorrect = result.pop("is_correct") is False
                result["error"] = "wrong final values" if is_incorrect else launch_error
            measurements.append(Measurement(system.name, name, worker_count, repeat, **result))
        return measurements


def _build_command(system: SystemSpec, interpreter: Path, task: Task) -> list[str]:
    if system.category == "psstrategy":
        return _build_psstrategy_command(system, task)
    module = f"benchmarks.compare.systems.{system.module}"
    if system.processes == "driver":
        return [str(interpreter), "-m", module, task.directory]
    roles = [str(rank) for rank in range(task.worker_count)]
    if system.processes == "server and workers":
        roles.insert(0, "server")
    peer_launcher = [str(interpreter), "-m", "benchmarks.compare.peer_launcher"]
    return [*peer_launcher, module, task.directory, *roles]


def _build_psstrategy_command(system: SystemSpec, task: Task) -> list[str]:
    options, strategy_path = task.options, task.get_path("strategy.toml")
    lines = [
        f'mode = "{options["mode"]}"',
        f'build_strategy.wire_dtype = "{options["wire_dtype"]}"',
    ]
    if options["mode"] == "half-async":
        lines.append('max_staleness = "none"')
    if "merge_count" in options:
        lines += [
            f"trainer_runtime_config.communicator_{key} = {options['merge_count']}"
            for key in ("max_merge_var_num", "send_queue_size")
        ]
    strategy_path.write_text("\n".join(lines) + "\n")
    executable = str(Path(sysconfig.get_path("scripts")) / "psstrategy")
    script = Path(__file__).parent / "systems" / f"{system.module}.py"
    return [
        *(executable, "run", "--workers", str(task.worker_count), "--servers", "1"),
        *("--strategy", str(strategy_path), "--run-dir", str(task.get_path("run"))),
        *("--transport", options["transport"]),
        *(str(script), task.directory, executable),
    ]


def _run_command(command: list[str], task: Task, timeout_seconds: float) -> str | None:
    """Return an error message, or None if `command` succeeded."""
    # A proxy would capture loopback channels, and the other variables would change defaults.
    environment = {
        name: value
        for name, value in os.environ.items()
        if not name.lower().endswith("_proxy") and not name.startswith(("FLAGS_", "CPU_NUM"))
    }
    environment |= {
        "PYTHONPATH": str(_REPOSITORY_ROOT),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    with task.get_path("log").open("w") as log:
        try:
            process = psutil.Popen(
                command, cwd=task.directory, env=environment, stdout=log, stderr=subprocess.STDOUT
            )
        except FileNotFoundError as error:
            return f"{error.filename} is not installed"
    try:
        exit_status = process.wait(timeout_seconds)
    except psutil.TimeoutExpired:
        return f"timed out after {timeout_seconds:.0f} s"
    finally:
        _kill_process_tree(process)
    return f"exit status {int(exit_status)}" if exit_status else None


def _kill_process_tree(root: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in (*root.children(recursive=True), root):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        root.wait()
