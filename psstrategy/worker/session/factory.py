"""Opens a worker's sessions, under one identity."""

import json
import os
import secrets
import socket
from dataclasses import replace

from psstrategy.errors import JobTimeoutError, ServerLostError
from psstrategy.strategy import Strategy
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.settings import encode_settings
from psstrategy.transport.rpc.channel import Channel
from psstrategy.worker.config import WorkerConfig
from psstrategy.worker.session.coordinator_client import join_job
from psstrategy.worker.session.session import SessionContext, WorkerSession

# Without checkpoints a restarted server is useless, so only a broken connection is worth a wait.
_UNRECOVERABLE_TIMEOUT_SECONDS = 1.0


class SessionFactory:
    def __init__(
        self,
        config: WorkerConfig,
        strategy: Strategy,
        context: SessionContext,
        wait_for_servers: bool,
    ) -> None:
        self._addresses, self._context = config.server_addresses, context
        self._rpc_timeout_seconds = context.settings.rpc_timeout_seconds
        connection_config = config.connection_config
        heartbeat_timeout = min(connection_config.heartbeat_timeout, self._rpc_timeout_seconds)
        self._connection_config = replace(connection_config, heartbeat_timeout=heartbeat_timeout)
        self._join_request = pb.JoinRequest(
            rank=config.rank,
            client_id=secrets.randbits(63),
            host=socket.gethostname(),
            pid=os.getpid(),
            worker_count=config.worker_count,
            server_count=len(config.server_addresses),
            strategy_document=json.dumps(strategy.to_dict()),
            settings=encode_settings(context.settings),
            has_checkpoint=config.has_checkpoint,
            instance_id=config.instance_id,
            origin=config.origin,
            warm_start=pb.WarmStartOptions(
                url=config.init_from, exclude_patterns=config.init_exclude
            ),
        )
        self._waits_for_servers, self._is_recoverable = wait_for_servers, False

    def open_first_session(self) -> WorkerSession:
        session = self._open_session(self._rpc_timeout_seconds if self._waits_for_servers else 0)
        self._is_recoverable = session.join_response.is_recoverable
        return session

    def replace_session(
        self, session: WorkerSession, required_push_count: int, barrier_count: int
    ) -> WorkerSession:
        """Close `session` and rejoin. Raises `ServerLostError` if the job cannot continue."""
        session.close()
        request, is_recoverable = self._join_request, self._is_recoverable
        request.is_rejoin, request.barrier_count = True, barrier_count
        request.required_push_count = required_push_count
        request.required_global_step = max(
            request.required_global_step, session.coordinator.required_global_step
        )
        request.has_checkpoint |= session.coordinator.has_checkpoint
        try:
            return self._open_session(
                self._rpc_timeout_seconds if is_recoverable else _UNRECOVERABLE_TIMEOUT_SECONDS
            )
        except JobTimeoutError as error:
            hint = "" if is_recoverable else "; the job has no checkpoint directory to restore from"
            raise ServerLostError(f"{error}{hint}") from None

    def _open_session(self, timeout_seconds: float) -> WorkerSession:
        channels = [
            Channel(server_index, address, self._connection_config)
            for server_index, address in enumerate(self._addresses)
        ]
        try:
            join_response = join_job(channels[0], self._join_request, timeout_seconds)
            return WorkerSession(self._context, channels, join_response)
        except BaseException:
            for channel in channels:
                channel.close()
            raise
