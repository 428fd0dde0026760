"""Verifies that a joining worker belongs to the job, and has its configuration."""

import json
from typing import NamedTuple

from psstrategy.errors import MismatchError, RefusedError
from psstrategy.server.options import ServerOptions
from psstrategy.strategy import Settings, Strategy
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.settings import decode_settings


class _LaunchedProcess(NamedTuple):
    instance_id: int
    host: str
    pid: int


class JoinValidator:
    """The first worker's strategy and origin become the job's."""

    def __init__(self, options: ServerOptions) -> None:
        self.strategy_document = ""
        self._options = options
        self._settings: Settings | None = None
        self._origin = ""
        self._process_per_rank: dict[int, _LaunchedProcess] = {}

    def validate_request(self, request: pb.JoinRequest, has_generation: bool) -> Settings:
        """Return the job's settings, or raise `MismatchError` or `RefusedError`."""
        options = self._options
        self._validate_origin(request)
        self._validate_instance(request)
        if request.server_count != len(options.servers):
            raise MismatchError(
                f"worker {request.rank} lists {request.server_count} servers, but the job has "
                f"{len(options.servers)}: give every role the same list"
            )
        # A launcher or a later worker may scale the job, and so has a different count.
        has_initial_count = not (options.supervised or has_generation or request.is_rejoin)
        if has_initial_count and request.rank < request.worker_count != options.workers:
            raise MismatchError(
                f"worker {request.rank} expects {request.worker_count} workers, but server 0 was "
                f"started for {options.workers}"
            )
        settings = decode_settings(request.settings)
        if self._settings is None:
            self.strategy_document, self._settings = request.strategy_document, settings
        elif settings != self._settings:
            differences = _list_strategy_differences(
                request.strategy_document, self.strategy_document
            ) or _list_settings_differences(settings, self._settings)
            raise MismatchError(
                f"the strategy of worker {request.rank} differs from the job's: "
                + "; ".join(differences)
            )
        self._origin = self._origin or request.origin
        return self._settings

    def _validate_origin(self, request: pb.JoinRequest) -> None:
        if request.origin and self._origin and request.origin != self._origin:
            raise RefusedError(
                f"worker {request.rank} runs {request.origin}, but the job at "
                f"{self._options.servers[0]} runs {self._origin}: give each job its own ports, or "
                "if this is one job, set the same PSSTRATEGY_JOB_ID on all its servers and workers"
            )

    def _validate_instance(self, request: pb.JoinRequest) -> None:
        """Admit one process for each start of a rank, and none from before its latest start."""
        if not request.instance_id:
            return
        process = _LaunchedProcess(request.instance_id, request.host, request.pid)
        owner = self._process_per_rank.get(request.rank, process)
        if process != owner and process.instance_id <= owner.instance_id:
            raise RefusedError(
                f"process {process.pid} on {process.host} cannot be worker {request.rank}, because "
                f"process {owner.pid} on {owner.host} has taken that rank: of a worker and its "
                "child processes, only one may join the job"
            )
        self._process_per_rank[request.rank] = process


def _list_strategy_differences(document: str, expected_document: str) -> list[str]:
    expected_strategy = Strategy.from_dict(json.loads(expected_document))
    return Strategy.from_dict(json.loads(document)).differences(expected_strategy)


def _list_settings_differences(settings: Settings, expected_settings: Settings) -> list[str]:
    expected_values = expected_settings.to_dict()
    return [
        f"{key} is {value}, not {expected_values[key]}"
        for key, value in settings.to_dict().items()
        if value != expected_values[key]
    ]
