"""Derives the health of each process from a poll of the coordinator."""

from psstrategy.launch.spec import PollResult
from psstrategy.launch.supervision.commands import ServerEndpoints
from psstrategy.launch.supervision.coordinator_view import CoordinatorView
from psstrategy.launch.supervision.process import ManagedProcess

_UNREACHABLE_TIMEOUT_SECONDS = 5.0


def update_health(
    processes: list[ManagedProcess],
    endpoints: ServerEndpoints,
    view: CoordinatorView,
    result: PollResult | None,
) -> None:
    """Kill the processes that have timed out.

    `result` is None if the poll was not answered. Otherwise `view` already includes it.
    """
    events = result["events"] if result else []
    lost_indices = {event["server"] for event in events if event["kind"] == "server_lost"}
    for process in processes:
        entry = view.get_entry(process)
        if process.role == "worker":
            if result and entry:
                process.update_worker_health(entry["state"], entry["pid"])
            continue
        address = endpoints.addresses[process.index]
        if process.index == 0:
            timeout_seconds = endpoints.connection_config.heartbeat_timeout
            process.update_server_health(result is not None, timeout_seconds, address)
        elif result and entry:
            is_up = entry["state"] == "up" and entry["pid"] == process.pid
            process.update_server_health(is_up, _UNREACHABLE_TIMEOUT_SECONDS, address)
        # During a rollback no server has an entry, and only its first event names the lost one.
        elif result and (
            process.is_unresponsive or (process.has_responded and process.index in lost_indices)
        ):
            process.update_server_health(False, _UNREACHABLE_TIMEOUT_SECONDS, address)
