"""How a worker leaves its job, depending on how its script ends."""

import contextlib
import os
import sys
import traceback
from collections.abc import Iterator

from psstrategy.consistency.mode_policy import ModePolicy
from psstrategy.errors import JobError, MismatchError
from psstrategy.worker.session.manager import SessionManager
from psstrategy.worker.session.session import WorkerSession
from psstrategy.worker.session.snapshots import SnapshotRecorder


class WorkerDrained(SystemExit):
    """Ends a worker that a scale-down removed, before it runs the code after its loop."""


def leave_job(
    manager: SessionManager,
    snapshots: SnapshotRecorder,
    policy: ModePolicy,
    script_error: BaseException | None,
) -> None:
    """The final heartbeat reports the tracked state."""

    def flush_and_leave(session: WorkerSession) -> None:
        session.communicator.flush()
        snapshots.capture_if_reportable()
        session.leave_job(is_finished=not isinstance(script_error, WorkerDrained))

    if script_error is None or (isinstance(script_error, SystemExit) and not script_error.code):
        try:
            manager.loader.end_script()
        except JobError as error:
            leave_job(manager, snapshots, policy, error)
            raise
        manager.run_with_rejoin(flush_and_leave)
        return
    session = manager.get_session()
    with contextlib.suppress(JobError):  # It must not replace the script's error.
        if not (policy.push_waits_for_workers or session.needs_rejoin):
            with contextlib.suppress(ValueError):
                session.communicator.flush()
        with contextlib.suppress(Exception):  # The tracked state may be the cause of the error.
            snapshots.capture_if_reportable()
        session.leave_job(is_finished=False)


@contextlib.contextmanager
def exit_on_error() -> Iterator[None]:
    """For an exit handler, whose exceptions do not change the exit status."""
    try:
        yield
    except (JobError, MismatchError):
        traceback.print_exc()
        for stream in (sys.stdout, sys.stderr):
            stream.flush()
        os._exit(1)


def get_uncaught_error() -> BaseException | None:
    """At exit, the exception that ended the script. An interactive interpreter has none."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
