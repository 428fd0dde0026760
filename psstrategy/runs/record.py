"""Writes the results of polling the coordinator to the files of a run directory."""

import json
import logging
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

from psstrategy.runs import layout
from psstrategy.runs.directory import RecordDirectory

Json = Mapping[str, Any]

_SERVER_SAMPLE_SECONDS = 1.0
_SERVER_KEYS = (*layout.SERVER_METRICS, "tables")
_STATUS_KEYS = ("mode", "strategy", "batch_size", "fold", "cores")


class RunRecorder:
    """Records one launch. Not thread-safe.

    An existing record in `run_dir` is archived immediately, because only the servers can tell
    whether this job resumes. If it does, that record is restored and appended to.
    """

    def __init__(
        self, run_dir: str | os.PathLike[str], *, command: list[str], workers: int, servers: int
    ) -> None:
        self._directory = RecordDirectory(Path(run_dir))
        self._launch_time = time.time()
        self._clock_offset: float | None = None
        self._parameters: dict[str, Any] = {
            "format_version": layout.FORMAT_VERSION,
            "global_batch_size": 1,
            "seq_length": 1,
            "world_size": workers,
            "time_unit": "ms",
            "command": list(command),
            "workers": workers,
            "servers": servers,
            **dict.fromkeys(_STATUS_KEYS),
            "outcome": "running",
            "launches": [],
        }
        self._peak_memory_per_rank: dict[int, float] = {}
        self._written_text_per_file: dict[str, str] = {}
        self._timing_columns: Sequence[str] = layout.COLUMNS[layout.TIMINGS]
        self._generation = 0
        self._step = 0
        self._step_start_time: float | None = None
        self._elapsed_before = 0.0
        self._awaiting_first_step = True
        self._pending_server_samples: list[Json] = []
        self._server_sample_time = -math.inf
        self._stopped, self._awaiting_workers = False, True
        self._directory.create_empty_record()
        self._write_summaries()

    def record_poll(self, poll: Json | None) -> None:
        """Record one result of `JobControl.poll`."""
        if poll is None or self._stopped:
            return
        status = poll["status"]
        steps, metrics, events = (poll.get(key, []) for key in ("steps", "metrics", "events"))
        self._update_clock_offset(
            [row[3] for row in steps[-1:]] + [event["time"] for event in events]
        )
        with self._stop_on_disk_error():
            if status["generation"] not in (0, self._generation):
                self._begin_generation(status)
                # The lists may still hold items from before the rollback.
                steps = [row for row in steps if row[0] <= status["step"]]
                metrics = [entry for entry in metrics if entry["step"] <= status["step"]]
            self._record_events(events)
            self._record_steps(steps)
            self._append_json(layout.METRICS, metrics)
            self._record_timings(poll.get("timings", []))
            self._record_status(status)
            self._write_summaries()

    def record_event(self, kind: str, message: str) -> None:
        """Record an event of the launcher."""
        if not self._stopped:
            with self._stop_on_disk_error():
                entry = {
                    "time": self._to_server_time(time.time()),
                    "kind": kind,
                    "message": message,
                }
                self._append_json(layout.EVENTS, [entry])

    def close(self, outcome: str) -> None:
        """Finish the record. A record that is never closed keeps the outcome "running"."""
        if not self._stopped:
            with self._stop_on_disk_error():
                self._append_json(layout.SERVERS, self._pending_server_samples)
                self._parameters["outcome"] = outcome
                self._write_summaries()
        self._stopped = True

    def compute_samples_per_second(self) -> float:
        """Return `Run.samples_per_second` of this record, or 0 if a disk error corrupted it."""
        from psstrategy.runs.throughput import select_timed_steps

        try:
            if not self._directory.read_last_step():
                return 0.0
            steps = self._directory.read_columns(layout.STEPS, "samples", "time")
            steps |= self._directory.read_columns(layout.LOSS, "iter_time")
            return select_timed_steps(steps, self._parameters).throughput
        except (OSError, ValueError, IndexError):
            return 0.0

    @contextmanager
    def _stop_on_disk_error(self) -> Iterator[None]:
        """Stop recording on an `OSError`, such as a full disk, so that training continues."""
        try:
            yield
        except OSError as error:
            self._stopped = True
            logging.getLogger(__name__).error("The run is no longer being recorded: %s", error)

    def _update_clock_offset(self, server_timestamps: Sequence[float]) -> None:
        """Estimate the offset of server 0's clock, which may be on another host."""
        if server_timestamps:
            offset = max(server_timestamps) - time.time()
            self._clock_offset = (
                offset if self._clock_offset is None else max(self._clock_offset, offset)
            )

    def _to_server_time(self, local_time: float) -> float:
        return local_time + (self._clock_offset or 0)

    def _begin_generation(self, status: Json) -> None:
        if not self._generation and status["first_step"] > 0:
            self._resume_archived_record()
        self._generation = status["generation"]
        self._roll_back(status["first_step"])

    def _resume_archived_record(self) -> None:
        archive = self._directory.find_latest_archive()
        if archive is None:
            return
        try:
            archived_parameters = json.loads(archive.get_path(layout.PARAMETERS).read_bytes())
        except ValueError:
            return
        if archived_parameters.get("format_version") != layout.FORMAT_VERSION:
            return
        self._directory.restore_archive(archive)
        self._written_text_per_file.clear()
        with self._directory.get_path(layout.TIMINGS).open(encoding="utf-8") as timings:
            self._timing_columns = timings.readline().split()
        self._parameters["launches"] = launches = archived_parameters["launches"]
        if launches:
            last_launch = launches[-1]
            training_seconds = (
                self._directory.read_last_step()["time"] - last_launch["first_step_began"]
            )
            self._elapsed_before = last_launch["elapsed_before"] + max(training_seconds, 0)
        for line in (
            self._directory.get_path(layout.MEMORY).read_text(encoding="utf-8").splitlines()[1:]
        ):
            rank, megabytes = line.split("\t")
            self._record_peak_memory(int(rank), float(megabytes))

    def _roll_back(self, step: int) -> None:
        self._directory.truncate_after_step(step)
        lines = (
            self._directory.get_path(layout.METRICS).read_text(encoding="utf-8").splitlines(True)
        )
        retained_lines = (line for line in lines if json.loads(line)["step"] <= step)
        self._directory.replace(layout.METRICS, "".join(retained_lines))
        self._step = step

    def _record_events(self, events: Sequence[Json]) -> None:
        self._append_json(layout.EVENTS, events)
        for event in events:
            # Start-up and recovery time is excluded from the next step's duration.
            self._awaiting_workers |= event["kind"] == "restored"
            if event["kind"] in ("restored", "joined") and self._awaiting_workers:
                self._step_start_time = event["time"]

    def _record_steps(self, steps: Sequence[Sequence[Any]]) -> None:
        if not steps:
            return
        # A step number that does not increase indicates a rollback between two polls.
        rollback_indices = [
            index for index in range(1, len(steps)) if steps[index][0] <= steps[index - 1][0]
        ]
        for start, end in pairwise([0, *rollback_indices, len(steps)]):
            if steps[start][0] <= self._step:
                self._roll_back(steps[start][0] - 1)
            self._append_steps(steps[start:end])

    def _append_steps(self, steps: Sequence[Sequence[Any]]) -> None:
        first_end_time, launch_time = steps[0][3], self._to_server_time(self._launch_time)
        start_time = self._step_start_time
        if start_time is None or start_time > first_end_time:
            start_time = (
                min(launch_time, first_end_time) if self._awaiting_first_step else first_end_time
            )
        if self._awaiting_first_step:
            self._awaiting_first_step = False
            self._parameters["launches"].append(
                {
                    "launched": min(launch_time, start_time),
                    "first_step_began": start_time,
                    "elapsed_before": self._elapsed_before,
                }
            )
        loss_lines, step_lines = [], []
        for step, loss, samples, end_time, staleness in steps:
            loss_text = "" if loss is None else f"{loss:.9g}"
            loss_lines.append(f"{step}\t{loss_text}\t{max(end_time - start_time, 0) * 1e3:.4f}\n")
            step_lines.append(
                f"{step}\t{samples}\t{end_time:.6f}\t{staleness or 0}\t{bool(loss_text):d}\n"
            )
            start_time = end_time
        # In this order, a concurrent reader finds a steps row for every loss row.
        self._directory.append(layout.STEPS, "".join(step_lines))
        self._directory.append(layout.LOSS, "".join(loss_lines))
        self._step, self._step_start_time, self._awaiting_workers = steps[-1][0], start_time, False

    def _record_timings(self, timings: Sequence[Json]) -> None:
        rows = ([entry.get(key) for key in self._timing_columns] for entry in timings)
        lines = ("\t".join("" if cell is None else str(cell) for cell in row) for row in rows)
        self._directory.append(layout.TIMINGS, "".join(f"{line}\n" for line in lines))

    def _record_status(self, status: Json) -> None:
        parameters = self._parameters
        parameters.update({key: status[key] for key in _STATUS_KEYS if status.get(key)})
        if not self._awaiting_first_step:
            parameters["launches"][-1]["mode"] = parameters["mode"]
        if parameters["batch_size"]:
            pushes_per_step = parameters["workers"] if parameters["mode"] == "sync" else 1
            global_batch_size = (
                parameters["batch_size"] * (parameters["fold"] or 1) * pushes_per_step
            )
            parameters["global_batch_size"] = global_batch_size
        elif status["step"]:
            parameters["global_batch_size"] = max(round(status["samples"] / status["step"]), 1)

        servers = [server for server in status["servers"] if server.get("state") == "up"]
        ranked_processes = [(worker["rank"], worker) for worker in status["workers"]]
        ranked_processes += [
            (layout.get_server_rank(server["index"]), server) for server in servers
        ]
        for rank, process in ranked_processes:
            if peak_bytes := process.get("peak_memory_bytes"):
                self._record_peak_memory(rank, peak_bytes / layout.MEGABYTE)
        if servers:
            now = time.time()
            timestamp = {"time": self._to_server_time(now)}
            self._pending_server_samples = [
                timestamp | {key: server.get(key) for key in _SERVER_KEYS} for server in servers
            ]
            if now - self._server_sample_time >= _SERVER_SAMPLE_SECONDS:
                self._append_json(layout.SERVERS, self._pending_server_samples)
                self._pending_server_samples, self._server_sample_time = [], now

    def _record_peak_memory(self, rank: int, megabytes: float) -> None:
        self._peak_memory_per_rank[rank] = max(self._peak_memory_per_rank.get(rank, 0), megabytes)

    def _append_json(self, name: str, entries: Iterable[Json]) -> None:
        self._directory.append(name, "".join(json.dumps(entry) + "\n" for entry in entries))

    def _write_summaries(self) -> None:
        ranks = sorted(self._peak_memory_per_rank, key=lambda rank: (rank < 0, abs(rank)))
        memory = "".join(f"{rank}\t{self._peak_memory_per_rank[rank]:.3f}\n" for rank in ranks)
        for name, text in [
            (layout.MEMORY, layout.format_header(layout.MEMORY) + memory),
            (layout.PARAMETERS, json.dumps(self._parameters, indent=2) + "\n"),
        ]:
            if self._written_text_per_file.get(name) != text:
                self._directory.replace(name, text)
                self._written_text_per_file[name] = text
