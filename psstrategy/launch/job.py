"""Runs one job from start to end."""

import contextlib
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from psstrategy.errors import JobError
from psstrategy.launch.reporting.console import JobConsole
from psstrategy.launch.run_directory import RunDirectory
from psstrategy.launch.spec import JobSpec, Outcome, PollResult
from psstrategy.launch.supervision.termination import JobTermination
from psstrategy.open_files import raise_open_file_limit

if TYPE_CHECKING:
    from psstrategy.launch.supervision.supervisor import Supervisor


def run_job(
    spec: JobSpec,
    *,
    quiet: bool = False,
    echo: bool | None = None,
    time_limit: float | None = None,
    on_poll: Callable[[PollResult], bool | None] | None = None,
) -> Outcome:
    """Start a job, supervise it until it ends, and leave no process running.

    `quiet` prints nothing; the processes' output is still logged in the run directory, and
    `echo=True` prints it as well. `on_poll` receives the coordinator's report about four times per
    second, and stops the job by returning true. A job that is stopped by `on_poll`, `time_limit`
    or a signal saves first, and so does one whose workers fail.

    A failed job returns an `Outcome`; only a job that cannot be started raises. On the main
    thread, SIGINT and SIGTERM give the state `interrupted`, on which a caller's loop should end.
    """
    from psstrategy.launch.backends.slots import list_usable_slots
    from psstrategy.launch.network import load_user_certificate
    from psstrategy.launch.redaction import SecretRedactor
    from psstrategy.launch.reporting.status_publisher import StatusPublisher
    from psstrategy.launch.supervision.callback_queue import CallbackQueue
    from psstrategy.launch.supervision.process_manager import ProcessManager
    from psstrategy.launch.supervision.supervisor import Supervisor

    if not Path(spec.script).exists():
        raise ValueError(f"there is no script {spec.script}: launcher options must precede it")
    # Both raise for an invalid `spec`, before the run directory is created.
    load_user_certificate(spec)
    list_usable_slots(spec)
    raise_open_file_limit()
    console = JobConsole(echo=not quiet if echo is None else echo, quiet=quiet)
    deadline = None if time_limit is None else time.monotonic() + time_limit
    pending_signals: list[signal.Signals] = []

    def check_stop_conditions() -> None:
        nonlocal deadline
        if pending_signals:
            received = pending_signals.pop(0)
            raise JobTermination("interrupted", f"received {received.name}", 128 + received)
        if deadline is not None and time.monotonic() > deadline:
            deadline = None
            raise JobTermination("timed out", f"the time limit of {time_limit:g} s has passed")

    def handle_poll(result: PollResult) -> None:
        if on_poll is not None and on_poll(result):
            raise JobTermination("stopped", exit_code=0)

    with contextlib.closing(RunDirectory(spec)) as run_directory:
        message = f"run directory {run_directory.path}"
        if run_directory.has_previous_run:
            message += " (its previous record is continued if this job resumes, else archived)"
        console.print_message(message)
        callbacks, redactor = CallbackQueue(), SecretRedactor(spec)
        manager = ProcessManager(spec, run_directory, console, callbacks, redactor)
        publisher = StatusPublisher(spec, run_directory, console, redactor)
        supervisor = Supervisor(
            spec, run_directory, manager, callbacks, publisher, check_stop_conditions, handle_poll
        )
        termination = JobTermination("failed", "the launcher raised an exception")
        with _catch_signals(pending_signals.append):
            try:
                termination = _supervise_job(supervisor, spec, console)
            finally:
                try:
                    supervisor.close()
                except JobError as close_error:
                    termination = termination.with_error(str(close_error))
                state, error = termination.state, redactor.redact_text(termination.error)
                status = publisher.publish_result(supervisor.build_status(), state, error)
            if not quiet and state != "failed":
                publisher.print_summary(status)
    return Outcome(state, error, termination.exit_code, run_directory.path, status)


def _supervise_job(supervisor: "Supervisor", spec: JobSpec, console: JobConsole) -> JobTermination:
    try:
        supervisor.run()
    except JobError as error:
        return JobTermination("failed", str(error))
    except JobTermination as termination:
        if spec.no_checkpoint:
            return termination
        try:
            if termination.state != "failed":
                cause = termination.error or "stopping"
                message = f"{cause}: saving a checkpoint; press Ctrl-C again to skip it"
            elif supervisor.check_unsaved_steps():
                message = "the job has failed: saving a checkpoint; press Ctrl-C to skip it"
            else:
                return termination
            console.print_message(message)
            supervisor.save_checkpoint()
        except (JobError, JobTermination) as error:
            return termination.with_error(f"no final checkpoint was saved: {error}")
        return termination
    return JobTermination("finished", exit_code=0)


@contextlib.contextmanager
def _catch_signals(on_signal: Callable[[signal.Signals], None]) -> Iterator[None]:
    signal_numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # It is ignored under nohup.
        signal_numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for signal_number in signal_numbers:
                previous_handler = signal.signal(
                    signal_number, lambda number, _: on_signal(signal.Signals(number))
                )
                stack.callback(signal.signal, signal_number, previous_handler or signal.SIG_DFL)
        yield
