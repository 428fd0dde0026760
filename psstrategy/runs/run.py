"""A recorded run. Each file is read on first access."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from psstrategy.runs import layout
from psstrategy.runs.metrics import compute_final_metrics
from psstrategy.runs.parsing import normalize_name, read_json_lines, read_json_object, read_table
from psstrategy.runs.throughput import select_timed_steps


class Run:
    """A psstrategy run directory, or the three files that ModelLink's log parser writes.

    Tables with a `time` column (Unix seconds) also get `elapsed`: seconds since the first step
    started, including recoveries and excluding the time between launches.
    """

    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        """Open the run in directory `path`, or the one with the file prefix `path`."""
        path = Path(path).expanduser()
        candidates = [path, path / layout.PREFIX]
        for name in (layout.LOSS, layout.MEMORY, layout.PARAMETERS):
            candidates.append(Path(str(path).removesuffix(f"_{name}")))
        for prefix in candidates:
            files = (layout.LOSS, layout.MEMORY, layout.PARAMETERS) if prefix.name else ()
            if any(layout.get_file_path(prefix, name).is_file() for name in files):
                return cls(prefix)
        if not path.is_dir():
            raise FileNotFoundError(
                f"{path} is not a run directory, and {path}_loss.tsv is missing"
            )
        prefixes = sorted(str(file).removesuffix("_loss.tsv") for file in path.glob("*_loss.tsv"))
        hint = f"; pass one of these prefixes: {', '.join(prefixes[:10])}" if prefixes else ""
        raise FileNotFoundError(f"{path} has no {layout.PREFIX}_{layout.LOSS}{hint}")

    @property
    def name(self) -> str:
        is_in_run_directory = self.prefix.name == layout.PREFIX
        return self.prefix.resolve().parent.name if is_in_run_directory else self.prefix.name

    @property
    def report_path(self) -> Path:
        is_in_run_directory = self.prefix.name == layout.PREFIX
        return (
            self.prefix.with_name("report.html")
            if is_in_run_directory
            else self.get_file_path("report.html")
        )

    @cached_property
    def parameters(self) -> dict[str, Any]:
        path = self.get_file_path(layout.PARAMETERS)
        parameters = {normalize_name(key): value for key, value in read_json_object(path).items()}
        version = parameters.get("format_version", layout.FORMAT_VERSION)
        if version not in range(1, layout.FORMAT_VERSION + 1):
            raise ValueError(
                f"{path} has format version {version!r}, and this psstrategy reads up to "
                f"{layout.FORMAT_VERSION}: upgrade psstrategy"
            )
        return parameters

    @cached_property
    def is_native(self) -> bool:
        """Whether psstrategy recorded it, with samples and wall time for each step."""
        files = (self.get_file_path(layout.PARAMETERS), self.get_file_path(layout.STEPS))
        return all(file.exists() for file in files) and "format_version" in self.parameters

    @property
    def outcome(self) -> str | None:
        """The job's final state. It stays "running" if the launcher was killed."""
        return self.parameters.get("outcome") if self.is_native else None

    @property
    def incomplete_reason(self) -> str | None:
        """Why the record may be incomplete, as a predicate of "the run", or None."""
        if self.outcome == "running":
            return "is still running or was killed"
        return None if self.outcome in (None, "finished") else f"ended as {self.outcome!r}"

    @cached_property
    def steps(self) -> pd.DataFrame:
        """step, loss and iter_time by step. Native runs add samples, time, staleness, has_loss."""
        steps = self._read_keyed_table(layout.LOSS, "step")
        if not self.is_native:
            return steps
        details = self._read_keyed_table(layout.STEPS, "step")
        if not steps["step"].equals(details["step"]):
            details = details.set_index("step").reindex(steps["step"]).reset_index()
        return self._add_elapsed_column(steps.join(details.drop(columns="step")))

    @cached_property
    def samples_per_second(self) -> float:
        """The job's throughput, as `runs.throughput` defines it. 0 for an external log."""
        return select_timed_steps(self.steps, self.parameters).throughput if self.is_native else 0.0

    @cached_property
    def memory(self) -> pd.DataFrame:
        """rank_id and peak memory in MB. Servers have the ranks -1, -2 and so on."""
        return self._read_keyed_table(layout.MEMORY, "rank_id")

    @cached_property
    def timings(self) -> pd.DataFrame:
        """One row per worker and time window, with the seconds spent in each phase."""
        path, columns = self.get_file_path(layout.TIMINGS), layout.COLUMNS[layout.TIMINGS]
        if not path.exists():
            return self._add_elapsed_column(pd.DataFrame(columns=columns, dtype=float))
        optional_columns = layout.OPTIONAL_TIMING_COLUMNS
        return self._add_elapsed_column(
            read_table(
                path,
                columns,
                integer_columns=["rank"],
                optional_columns=optional_columns,
                is_growing=True,
            )
        )

    @cached_property
    def servers(self) -> pd.DataFrame:
        """About one row per server and second. `row_counts` is the sum over its tables."""
        entries = self._server_entries
        row_counts = [
            sum(table["rows"] for table in (entry["tables"] or {}).values()) for entry in entries
        ]
        return self._add_elapsed_column(
            pd.DataFrame(entries, columns=["time", *layout.SERVER_METRICS]).assign(rows=row_counts)
        )

    @cached_property
    def tables(self) -> pd.DataFrame:
        """The rows and bytes of each table on each server, at its latest sample."""
        tables_per_server = {
            entry["index"]: entry["tables"] for entry in self._server_entries if entry["tables"]
        }
        rows = [
            (name, index, table["rows"], table["bytes"])
            for index, tables in tables_per_server.items()
            for name, table in tables.items()
        ]
        return pd.DataFrame(sorted(rows), columns=["table", "server", "rows", "bytes"])

    @cached_property
    def metrics(self) -> pd.DataFrame:
        """One row per value given to `job.log`."""
        rows = [
            (entry["time"], entry["rank"], entry["step"], name, value)
            for entry in read_json_lines(self.get_file_path(layout.METRICS))
            for name, value in entry["values"].items()
        ]
        return self._add_elapsed_column(
            pd.DataFrame(rows, columns=["time", "rank", "step", "name", "value"])
        )

    @cached_property
    def final_metrics(self) -> dict[str, float]:
        """The final value of each name given to `job.log`, averaged over the ranks."""
        return compute_final_metrics(self.metrics)

    @cached_property
    def events(self) -> pd.DataFrame:
        entries = read_json_lines(self.get_file_path(layout.EVENTS))
        events = pd.DataFrame(entries, columns=["time", "kind", "message"])
        return self._add_elapsed_column(
            events.sort_values("time", kind="stable", ignore_index=True)
        )

    def get_file_path(self, name: str) -> Path:
        return layout.get_file_path(self.prefix, name)

    @cached_property
    def _server_entries(self) -> list[dict[str, Any]]:
        return read_json_lines(self.get_file_path(layout.SERVERS))

    def _read_keyed_table(self, name: str, key: str) -> pd.DataFrame:
        path = self.get_file_path(name)
        is_growing = self.outcome == "running"
        table = read_table(path, layout.COLUMNS[name], integer_columns=[key], is_growing=is_growing)
        if (np.diff(table[key]) > 0).all():
            return table
        table = table.drop_duplicates().sort_values(key, kind="stable", ignore_index=True)
        duplicate_keys = table[key][table[key].duplicated()]
        if len(duplicate_keys):
            raise ValueError(
                f"{path} has conflicting rows for {key} {duplicate_keys.iloc[0]}: keep one of them"
            )
        return table

    def _add_elapsed_column(self, table: pd.DataFrame) -> pd.DataFrame:
        times = table["time"].to_numpy(float)
        launches = self.parameters.get("launches") if self.is_native else None
        if not launches:
            return table.assign(elapsed=times - (times[0] if len(times) else 0))
        launch_times, start_times, elapsed_before = (
            np.array([launch[key] for launch in launches])
            for key in ("launched", "first_step_began", "elapsed_before")
        )
        launch_indices = np.maximum(np.searchsorted(launch_times, times, side="right") - 1, 0)
        return table.assign(
            elapsed=elapsed_before[launch_indices]
            + np.maximum(times - start_times[launch_indices], 0)
        )
