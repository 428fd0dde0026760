"""Show a run's progress, its servers and workers, and what each worker waits for.

It works on running, finished and crashed runs.

Example:
  psstrategy status psstrategy-runs/train-20270102-161500 --json
"""

import argparse
import json
from typing import Any

from psstrategy.launch import read_status
from psstrategy.launch.reporting.formatting import format_bytes, format_duration, format_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run_dir", metavar="RUN_DIR", help="run directory of the job")
    parser.add_argument("--json", action="store_true", help="print the full status as JSON")


def main(args: argparse.Namespace) -> int:
    status = read_status(args.run_dir)
    if args.json:
        print(json.dumps(status, indent=2))
        return 0
    mode = f" ({status['mode']})" if status["mode"] else ""
    print(
        f"{status['state']}{mode} after {format_duration(status['seconds'])}: "
        f"{format_progress(status)}"
    )
    if status["error"]:
        print(status["error"])
    if checkpoint := status["checkpoint"]:
        print(f"latest checkpoint: step {checkpoint['step']:,} in {status['checkpoint_dir']}")
    _print_table([_build_server_row(server) for server in status["servers"]])
    _print_table([_build_worker_row(worker) for worker in status["workers"]])
    return 0


def _get_process_columns(process: dict[str, Any]) -> dict[str, Any]:
    return {name: process[name] for name in ("host", "pid", "state", "restarts")}


def _build_server_row(server: dict[str, Any]) -> dict[str, Any]:
    tables = server.get("tables", {}).values()
    return {
        "server": server["index"],
        **_get_process_columns(server),
        "rows": f"{sum(table['rows'] for table in tables):,}",
        "tables": format_bytes(sum(table["bytes"] for table in tables)),
        "memory": format_bytes(server.get("memory_bytes", 0)),
    }


def _build_worker_row(worker: dict[str, Any]) -> dict[str, Any]:
    wait_description = worker.get("waiting_at") or ""
    if awaited_ranks := worker.get("waiting_for"):
        wait_description += f" for worker {', '.join(map(str, awaited_ranks))}"
    return {
        "worker": worker["rank"],
        **_get_process_columns(worker),
        "steps": f"{worker.get('steps', 0):,}",
        "samples": f"{worker.get('samples', 0):,}",
        "waits": wait_description.strip(),
    }


def _print_table(rows: list[dict[str, Any]]) -> None:
    from rich.console import Console
    from rich.table import Table

    if rows:
        table = Table(*rows[0], box=None, pad_edge=False)
        for row in rows:
            table.add_row(*map(str, row.values()))
        console = Console(markup=False, emoji=False, highlight=False)
        if not console.is_terminal:
            console.width = 200
        console.print("", table)
