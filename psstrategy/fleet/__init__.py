"""Paddle's fleet API, implemented on `connect` and `serve`. docs/paddle.md is the guide.

As in Paddle, the functions here are the methods of one `Fleet`.
"""

from psstrategy.fleet.lifecycle import Fleet
from psstrategy.fleet.roles import PaddleCloudRoleMaker, Role, UserDefinedRoleMaker

__all__ = ["Fleet", "PaddleCloudRoleMaker", "Role", "UserDefinedRoleMaker"]

_fleet = Fleet()

init = _fleet.init
distributed_optimizer = _fleet.distributed_optimizer
is_server = _fleet.is_server
is_worker = _fleet.is_worker
is_first_worker = _fleet.is_first_worker
worker_index = _fleet.worker_index
worker_num = _fleet.worker_num
server_index = _fleet.server_index
server_num = _fleet.server_num
server_endpoints = _fleet.server_endpoints
init_server = _fleet.init_server
run_server = _fleet.run_server
init_worker = _fleet.init_worker
job = _fleet.job
barrier_worker = _fleet.barrier_worker
stop_worker = _fleet.stop_worker
