"""Writes the status file, the run record and the progress line."""

import functools
import os
import time
from typing import TYPE_CHECKING

from psstrategy.checkpoint.redaction import redact_url
from psstrategy.launch.backends.slots import list_usable_slots
from psstrategy.launch.redaction import SecretRedactor, redact_command
from psstrategy.launch.reporting.console import JobConsole
from psstrategy.launch.reporting.summary import JobSummary
from psstrategy.launch.run_directory import RunDirectory
from psstrategy.launch.spec import FinalJobState, JobSpec, JobStatus, PollResult

if TYPE_CHECKING:
    from psstrategy.runs.record import RunRecorder

_PRINTED_EVENT_KINDS = ("restored", "checkpoint_failed", "checkpoint_damaged")


class StatusPublisher:
    def __init__(
        self,
        spec: JobSpec,
        run_directory: RunDirectory,
        console: JobConsole,
        redactor: SecretRedactor,
    ) -> None:
        self._spec, self._run_directory, self._console = spec, run_directory, console
        self._redactor = redactor
        self._summary = JobSummary()
        self._start_time = time.time()
        self._printed_messages: set[str] = set()
        self._command = redact_command(spec)
        checkpoint_url = run_directory.checkpoint_url
        self._constant_fields = {
            "command": self._command,
            "run_dir": str(run_directory.path),
            "checkpoint_dir": checkpoint_url and redact_url(checkpoint_url),
            "launcher_pid": os.getpid(),
            "slots": len(list_usable_slots(spec)) or None,
            "started": self._start_time,
        }

    @functools.cached_property
    def _recorder(self) -> "RunRecorder":
        # Created on first use, so that it does not delay the start of the processes.
        from psstrategy.runs.record import RunRecorder

        return RunRecorder(
            self._run_directory.path,
            command=self._command,
            workers=self._spec.workers,
            servers=self._spec.servers,
        )

    def record_event(self, kind: str, message: str) -> None:
        """Print and record an event of the launcher's own."""
        message = self._redactor.redact_text(message)
        self._console.print_message(message)
        self._recorder.record_event(kind, message)

    def record_poll(self, result: PollResult) -> None:
        events = [
            {**event, "message": self._redactor.redact_text(event["message"])}
            for event in result["events"]
        ]
        self._recorder.record_poll({**result, "events": events})
        self._summary.add_timings(result["timings"])
        for event in events:
            if event["kind"] in _PRINTED_EVENT_KINDS:
                self._console.print_message(event["message"])
        status = result["status"]
        if status["generation"] and status["fold"] > 1:
            self._print_once(f"CPU_NUM accumulates {status['fold']} batches into each step")

    def publish_progress(self, status: JobStatus) -> None:
        _ = self._recorder  # A previous run's record must not stand beside this run's status.
        self._console.show_progress(self._write_status({**status, "error": ""}))

    def publish_result(self, status: JobStatus, state: FinalJobState, error: str) -> JobStatus:
        """Close the record, then write and return the final status."""
        self._console.clear_progress()
        self._recorder.close(state)
        sample_rate = self._recorder.compute_samples_per_second()
        step_rate = sample_rate * status["step"] / max(1, status["samples"])
        rates = {"samples_per_second": sample_rate, "steps_per_second": step_rate}
        return self._write_status({**status, **rates, "state": state, "error": error})

    def print_summary(self, status: JobStatus) -> None:
        self._console.print_message(self._summary.format_text(status))

    def _write_status(self, status: JobStatus) -> JobStatus:
        now = time.time()
        status.update(self._constant_fields, updated=now, seconds=now - self._start_time)
        try:
            self._run_directory.write_status(status)
        except OSError as error:  # A full disk must not fail the job.
            path = self._run_directory.path
            self._print_once(f"cannot write the status in {path}: {error.strerror}")
        return status

    def _print_once(self, message: str) -> None:
        if message not in self._printed_messages:
            self._printed_messages.add(message)
            self._console.print_message(message)
