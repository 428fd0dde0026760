"""Runs a job on any back end: starts its processes, applies the restart policy, and stops it."""

import math
import time
from collections.abc import Callable
from concurrent.futures import Future

from psstrategy.errors import JobError
from psstrategy.launch.reporting.formatting import format_count
from psstrategy.launch.reporting.status_publisher import StatusPublisher
from psstrategy.launch.run_directory import RunDirectory
from psstrategy.launch.spec import JobSpec, JobStatus, PollResult
from psstrategy.launch.supervision.callback_queue import CallbackQueue
from psstrategy.launch.supervision.commands import ServerEndpoints
from psstrategy.launch.supervision.coordinator_view import CoordinatorView
from psstrategy.launch.supervision.health import update_health
from psstrategy.launch.supervision.poller import POLL_INTERVAL_SECONDS, CoordinatorPoller
from psstrategy.launch.supervision.process import FinalProcessState, ManagedProcess
from psstrategy.launch.supervision.process_manager import ProcessManager
from psstrategy.launch.supervision.restart_policy import (
    FailureReason,
    ProcessExit,
    RestartAction,
    RestartPolicy,
)
from psstrategy.launch.supervision.termination import JobTermination, build_failure

_TICK_SECONDS = 0.1
_PID_TIMEOUT_SECONDS = 2.0
_SERVER_EXIT_TIMEOUT_SECONDS = 10.0


class Supervisor:
    """`on_tick` is called every 0.1 s or sooner, and `on_poll` after each answered poll.

    Either may raise `JobTermination`.
    """

    _endpoints: ServerEndpoints

    def __init__(
        self,
        spec: JobSpec,
        run_directory: RunDirectory,
        manager: ProcessManager,
        callbacks: CallbackQueue,
        publisher: StatusPublisher,
        on_tick: Callable[[], None],
        on_poll: Callable[[PollResult], None],
    ) -> None:
        self._spec, self._run_directory, self._manager = spec, run_directory, manager
        self._callbacks, self._publisher = callbacks, publisher
        self._on_tick, self._on_poll = on_tick, on_poll
        self._policy = RestartPolicy(spec.max_restarts, not spec.no_checkpoint)
        self._view = CoordinatorView()
        self._poller: CoordinatorPoller | None = None
        self._state_override: str | None = "starting"  # Replaces the coordinator's state.
        self._needs_restart = False
        self._worker_count = spec.workers
        self._scale_request_id: str | None = None
        self._last_publish_time = time.monotonic()
        self._published_pids: list[int | None] = []

    def run(self) -> None:
        """Return once the job has finished and saved, or raise `JobTermination` or `JobError`."""
        manager = self._manager
        self._start_job(list(range(self._worker_count)), is_restart=False)
        while manager.unhandled_exits or manager.has_active_workers:
            self._tick()
            if self._needs_restart:
                message = "the workers are ahead of the last checkpoint: restarting the job from it"
                self._publisher.record_event("job_restarted", message)
                self._restart_job()
            self._handle_exits()
            self._handle_scale_request()
            self._report_ranks()
        self._state_override = "stopping"
        self._stop_servers()
        first_worker = manager.workers[0]
        is_abandoned = first_worker.final_state is FinalProcessState.ABANDONED
        if reason := self._policy.check_completion(is_abandoned):
            raise build_failure(first_worker, reason)

    def check_unsaved_steps(self) -> bool:
        """After a failure, return whether healthy servers hold steps that no checkpoint has."""
        self._state_override = "stopping"
        servers = self._manager.servers
        if self._poller is None or any(server.has_failed for server in servers):
            return False
        self._wait_for_coordinator(self._poller)
        is_healthy = not (self._view.has_failed or any(server.has_failed for server in servers))
        return is_healthy and self._view.has_unsaved_steps

    def save_checkpoint(self) -> None:
        """Call this before `close`, because the workers hold the tracked state."""
        self._state_override = "stopping"
        if self._poller is not None:
            self._wait_for_coordinator(self._poller)
            self._wait_for_call(self._poller.submit_call(lambda control: control.save()))
            self._wait_for_call(self._poller.poll_now())

    def close(self) -> None:
        """Kill all remaining processes."""
        self._stop_polling()
        self._manager.close()

    def build_status(self) -> JobStatus:
        processes = [
            process
            for process in self._manager.processes
            if process.pid and process.final_state is not FinalProcessState.RETIRED
        ]
        status = self._view.build_status(processes)
        status["state"] = self._state_override or status["state"]
        status.update(target_workers=self._worker_count, scale_request=self._scale_request_id)
        return status

    def _start_job(self, ranks: list[int], is_restart: bool) -> None:
        while not (endpoints := self._manager.prepare_hosts(ranks, self._wait_until)):
            if not is_restart:  # Probably a mistake in the hostfile, which must be reported.
                raise JobError(self._manager.pop_host_failures()[0])
        self._endpoints = endpoints
        for index in range(self._spec.servers):
            self._manager.start_server(index, endpoints, self._worker_count)
        for rank in ranks:
            self._start_worker(rank)
        poller = self._poller = CoordinatorPoller(
            endpoints.addresses[0],
            endpoints.connection_config,
            lambda result: self._callbacks.post(lambda: self._handle_poll(poller, result)),
        )
        self._report_ranks()

    def _start_worker(self, rank: int) -> None:
        has_checkpoint = self._view.has_checkpoint
        self._manager.start_worker(rank, self._endpoints, self._worker_count, has_checkpoint)

    def _stop_polling(self) -> None:
        if self._poller is not None:
            self._poller.close()
            self._poller = None

    def _tick(self) -> None:
        self._callbacks.run_pending(_TICK_SECONDS)
        self._manager.check_timeouts()
        self._on_tick()
        processes = self._manager.processes
        elapsed_seconds = time.monotonic() - self._last_publish_time
        pids = [process.pid for process in processes]
        if not pids or any(process.is_alive and not process.pid for process in processes):
            is_due = elapsed_seconds > _PID_TIMEOUT_SECONDS  # The status would omit a process.
        else:
            is_due = elapsed_seconds > POLL_INTERVAL_SECONDS or pids != self._published_pids
        if is_due:
            self._last_publish_time, self._published_pids = time.monotonic(), pids
            self._publisher.publish_progress(self.build_status())

    def _wait_until(self, condition: Callable[[], bool], timeout_seconds: float = math.inf) -> None:
        deadline = time.monotonic() + timeout_seconds
        while not condition() and time.monotonic() < deadline:
            self._tick()

    def _wait_for_future(
        self,
        future: Future,
        timeout_seconds: float = math.inf,
        should_abort: Callable[[], bool] = lambda: False,
    ) -> None:
        future.add_done_callback(lambda _: self._callbacks.post(lambda: None))  # Ends the tick.
        self._wait_until(lambda: future.done() or should_abort(), timeout_seconds)
        self._callbacks.run_pending()  # Applies the poll that preceded the call.

    def _wait_for_call(self, future: Future) -> None:
        """Wait for a call to the coordinator. Raises `JobError` if a server fails first."""
        servers = self._manager.servers
        self._wait_for_future(
            future, should_abort=lambda: any(server.has_failed for server in servers)
        )
        if not future.done():
            raise JobError(next(server.exit_description for server in servers if server.has_failed))
        future.result()

    def _wait_for_coordinator(self, poller: CoordinatorPoller) -> None:
        """Workers may have trained although no poll has been answered yet."""
        coordinator = self._manager.servers[0]
        self._wait_for_future(poller.poll_now())
        self._wait_until(lambda: coordinator.has_responded or not coordinator.is_alive)

    def _handle_poll(
        self, poller: CoordinatorPoller, result: PollResult | Exception | None
    ) -> None:
        if poller is not self._poller:
            return
        if isinstance(result, Exception):
            raise JobError(f"cannot poll the job: {result}") from result
        if result is not None:
            self._view.update(result["status"])
            self._publisher.record_poll(result)
        update_health(self._manager.processes, self._endpoints, self._view, result)
        if result is None or self._state_override == "stopping":
            return
        if result["status"]["state"] == "running":
            self._state_override = None
        elif result["status"]["state"] == "restarting":
            self._state_override, self._needs_restart = "recovering", True
        elif result["status"]["state"] == "failed":
            self._raise_coordinator_error(result["status"]["error"])
        self._on_poll(result)

    def _raise_coordinator_error(self, error: str) -> None:
        """Wait briefly for an exiting process, which may show the cause of `error`."""
        self._state_override = "stopping"
        self._wait_until(lambda: bool(self._manager.unhandled_exits), timeout_seconds=1.0)
        for process in self._manager.unhandled_exits:
            if process.role == "server" or process.has_error_code:
                raise build_failure(process, error)
        raise JobError(error)

    def _handle_exits(self) -> None:
        manager = self._manager
        for message in manager.pop_host_failures():
            self._publisher.record_event("host_lost", message)
        while process := manager.pop_exit():
            process_exit = manager.get_process_exit(process, self._view.global_step)
            if process.role == "server":
                self._handle_server_exit(process, process_exit)
            else:
                self._handle_worker_exit(process, process_exit)

    def _handle_server_exit(self, server: ManagedProcess, process_exit: ProcessExit) -> None:
        decision = self._policy.decide_server_exit(process_exit, self._manager.are_workers_done)
        server.record_history(decision.history)
        message = f"{server.exit_description}: {decision.reason}"
        match decision.action:
            case RestartAction.PROPAGATE_ERROR | RestartAction.FAIL_JOB:
                raise build_failure(server, decision.reason)
            case RestartAction.REPLACE_PROCESS:
                self._state_override = "recovering"
                self._publisher.record_event("server_replaced", message)
                self._manager.start_server(server.index, self._endpoints, self._worker_count)
            case RestartAction.RESTART_JOB:
                self._state_override = "recovering"
                self._publisher.record_event("job_restarted", message)
                self._restart_job()

    def _handle_worker_exit(self, worker: ManagedProcess, process_exit: ProcessExit) -> None:
        decision = self._policy.decide_worker_exit(process_exit, self._manager.has_active_workers)
        worker.record_history(decision.history)
        message = f"{worker.exit_description}: {decision.reason}"
        match decision.action:
            case RestartAction.PROPAGATE_ERROR:
                worker.record_final_state(FinalProcessState.FAILED)
                raise self._find_root_cause(worker)
            case RestartAction.FINISH_WORKER:
                self._manager.release_worker(worker, FinalProcessState.FINISHED)
            case RestartAction.RETIRE_WORKER:
                self._manager.release_worker(worker, FinalProcessState.RETIRED)
                if worker.index < self._worker_count:  # The job has scaled up again meanwhile.
                    self._start_worker(worker.index)
            case RestartAction.REPLACE_PROCESS:
                self._publisher.record_event("worker_replaced", message)
                self._start_worker(worker.index)
            case RestartAction.ABANDON_WORKER:
                self._manager.release_worker(worker, FinalProcessState.ABANDONED)
                self._publisher.record_event("worker_given_up", message)
            case RestartAction.FAIL_JOB:
                self._manager.release_worker(worker, FinalProcessState.ABANDONED)
                raise build_failure(worker, decision.reason)

    def _restart_job(self) -> None:
        self._stop_polling()
        self._needs_restart = False
        self._manager.kill_all(self._wait_until)
        for worker in self._manager.workers:
            if worker.is_draining:
                self._manager.release_worker(worker, FinalProcessState.RETIRED)
        ranks = [worker.index for worker in self._manager.workers if not worker.final_state]
        self._start_job(ranks, is_restart=True)

    def _find_root_cause(self, worker: ManagedProcess) -> JobTermination:
        """A dead or frozen server is reported as the cause of a worker's error."""
        self._state_override = "stopping"
        if self._poller is not None and self._view.has_started:
            self._wait_for_future(self._poller.poll_now(), timeout_seconds=0.5)
        self._callbacks.run_pending()
        for server in self._manager.servers:
            if not server.is_alive:
                return build_failure(server)
            if server.is_frozen():
                server.record_failure(FailureReason.UNRESPONSIVE, "is frozen or unreachable")
                return build_failure(server, f"then {build_failure(worker).error}")
        return build_failure(worker)

    def _handle_scale_request(self) -> None:
        request = self._run_directory.read_scale_request()
        if not request or request["id"] == self._scale_request_id:
            return
        self._scale_request_id, self._worker_count = request["id"], request["workers"]
        message = f"scaling to {format_count(self._worker_count, 'worker')}"
        self._publisher.record_event("scaled", message)
        for worker in self._manager.workers:
            if worker.is_alive and worker.index >= self._worker_count:
                worker.start_draining()
        restartable_states = (FinalProcessState.RETIRED, FinalProcessState.ABANDONED)
        for rank in range(self._worker_count):
            predecessor = self._manager.get_worker(rank)
            if predecessor is None or predecessor.final_state in restartable_states:
                self._start_worker(rank)

    def _report_ranks(self) -> None:
        workers = self._manager.workers
        if self._poller is not None:
            self._poller.set_ranks(
                [worker.index for worker in workers if worker.final_state or worker.has_left],
                [worker.index for worker in workers if worker.is_alive and worker.is_draining],
            )

    def _stop_servers(self) -> None:
        assert self._poller is not None
        servers, should_save = self._manager.servers, not self._spec.no_checkpoint
        if should_save:
            self._wait_for_coordinator(self._poller)
        else:
            self._wait_for_future(self._poller.poll_now())
            if not servers[0].has_responded:
                return
        if error := self._view.failure_reason:  # As when a lost worker had samples of its own.
            raise JobError(error)
        has_unsaved_steps = self._view.has_unsaved_steps or not servers[0].has_responded
        try:
            self._wait_for_call(self._poller.submit_call(lambda control: control.stop(should_save)))
        except JobError as error:
            if should_save and has_unsaved_steps:
                raise JobError(f"the final checkpoint was not saved: {error}") from None
            return
        self._stop_polling()
        self._wait_until(
            lambda: not any(server.is_alive and server.has_responded for server in servers),
            _SERVER_EXIT_TIMEOUT_SECONDS,
        )
