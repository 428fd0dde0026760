import pytest

from psstrategy.launch.supervision.commands import ServerEndpoints
from psstrategy.launch.supervision.coordinator_view import CoordinatorView
from psstrategy.launch.supervision.health import update_health
from psstrategy.launch.supervision.process import ManagedProcess
from psstrategy.launch.supervision.restart_policy import RestartHistory
from psstrategy.transport.security import ConnectionConfig

# The address of server 1 is a prefix of the address of server 2.
ADDRESSES = ["127.0.0.1:6000", "127.0.0.1:700", "127.0.0.1:7001"]


@pytest.mark.parametrize("lost_index", [1, 2])
def test_rollback_marks_only_lost_server_as_unresponsive(lost_index):
    endpoints = ServerEndpoints(ADDRESSES, ADDRESSES, ConnectionConfig("token"))
    servers = [ManagedProcess("server", index, None, index, RestartHistory()) for index in range(3)]
    view = CoordinatorView()

    def apply_poll(server_entries, events):
        status = {"generation": 0, "checkpoint": None, "servers": server_entries, "workers": []}
        view.update(status)
        update_health(servers, endpoints, view, {"status": status, "events": events})
        return [server.index for server in servers if server.is_unresponsive]

    for server in servers:
        server.record_start(pid=100 + server.index)
    up_entries = [{"index": server.index, "pid": server.pid, "state": "up"} for server in servers]
    assert apply_poll(up_entries, []) == []
    event = {"kind": "server_lost", "server": lost_index, "message": ADDRESSES[lost_index]}
    assert apply_poll([], [event]) == [lost_index]
    assert apply_poll([], []) == [lost_index]
    assert apply_poll(up_entries, []) == []
