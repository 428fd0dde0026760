"""Resets every shard for a new generation: from the latest valid checkpoint, or empty."""

import asyncio
import secrets
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from psstrategy import checkpoint
from psstrategy.errors import CheckpointError, JobTimeoutError
from psstrategy.server.coordinator.catalog import Catalog
from psstrategy.server.coordinator.progress import decode_step_counters
from psstrategy.server.coordinator.shard_group import METADATA_SHARD_INDEX, ShardGroup
from psstrategy.server.coordinator.telemetry import TelemetryBuffer
from psstrategy.strategy import Settings
from psstrategy.transport.errors import UnreachableError
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.settings import encode_settings
from psstrategy.transport.rpc import methods

if TYPE_CHECKING:
    from psstrategy.checkpoint import CheckpointDirectory, Manifest

# Generation ids appear in JSON, whose readers may store integers as float64.
_GENERATION_ID_BITS = 52


@dataclass(frozen=True)
class InitialState:
    """What the shards contain at the start of a generation."""

    generation_id: int
    settings: Settings
    catalog: Catalog
    manifest: "Manifest | None"
    job_record: dict[str, Any]
    """The manifest's `job` record, or empty."""
    global_step: int


class JobRestorer:
    """`job_id` identifies the job as the owner of `directory`, across restarts of server 0."""

    def __init__(
        self,
        shards: ShardGroup,
        telemetry: TelemetryBuffer,
        directory: "CheckpointDirectory | None",
        job_id: str,
    ) -> None:
        self._shards, self._telemetry = shards, telemetry
        self._directory, self._job_id = directory, job_id

    async def restore_job(self, settings: Settings) -> InitialState:
        if (directory := self._directory) is None:
            state, _ = await self._reset_shards(settings, "", None)
            return state
        directory.set_timeout(settings.rpc_timeout_seconds)
        if warning := await asyncio.to_thread(directory.validate_contents):
            self._telemetry.record_event("checkpoint_unrecognized", warning)
        await asyncio.to_thread(directory.acquire_ownership, self._job_id)
        probe_name = await asyncio.to_thread(directory.write_probe)
        try:
            if restored_state := await self._restore_latest(directory, settings, probe_name):
                return restored_state
            state, _ = await self._reset_shards(settings, probe_name, None)
            return state
        finally:
            await asyncio.to_thread(directory.remove_probe, probe_name)

    async def release_directory(self) -> None:
        if self._directory:
            await asyncio.to_thread(self._directory.release_ownership)

    async def _restore_latest(
        self, directory: "CheckpointDirectory", settings: Settings, probe_name: str
    ) -> InitialState | None:
        """Return None if there is no checkpoint. Raises if all checkpoints are corrupt."""
        corruption_messages = []
        candidates = await asyncio.to_thread(directory.list_candidates)
        while candidate := await asyncio.to_thread(next, candidates, None):
            if isinstance(candidate, checkpoint.Corruption):
                reason = candidate.reason
            else:
                state, reason = await self._reset_shards(settings, probe_name, candidate)
                if not reason:
                    message = f"resumed at step {state.global_step} from {candidate.name}"
                    self._telemetry.record_event("restored", message)
                    return state
            corruption_messages.append(f"checkpoint {candidate.name} is corrupt: {reason}")
            self._telemetry.record_event("checkpoint_damaged", corruption_messages[-1])
        if corruption_messages:
            raise CheckpointError(
                f"no checkpoint in {directory} can be loaded; use a new checkpoint directory to "
                f"start a new job. The latest {corruption_messages[0]}"
            )
        return None

    async def _reset_shards(
        self, settings: Settings, probe_name: str, manifest: "Manifest | None"
    ) -> tuple[InitialState, str]:
        """Also returns the reason if a shard found the checkpoint corrupt."""
        generation_id = secrets.randbits(_GENERATION_ID_BITS) + 1
        shard_count, job_record = self._shards.shard_count, manifest.job if manifest else {}
        catalog = Catalog(settings, shard_count, job_record)
        step_counters = decode_step_counters(job_record)
        requests = [
            pb.ResetRequest(
                generation=generation_id,
                shard_index=shard_index,
                shard_count=shard_count,
                coordinator_address=self._shards.coordinator_address,
                settings=encode_settings(settings),
                probe_file_name=probe_name,
                checkpoint_name=manifest.name if manifest else "",
                step_counters=step_counters if shard_index == METADATA_SHARD_INDEX else None,
            )
            for shard_index in range(shard_count)
        ]
        for spec in manifest.specs if manifest else ():
            assignments = catalog.add_restored_table(spec).build_assignments(shard_count)
            for request, assignment in zip(requests, assignments, strict=True):
                request.tables.append(assignment)
        timeout_seconds = settings.rpc_timeout_seconds
        try:
            responses = await self._shards.scatter_requests(
                methods.RESET, requests, retry_seconds=timeout_seconds
            )
        except UnreachableError as error:
            raise JobTimeoutError(f"after {timeout_seconds:g} s, {error}") from None
        state = InitialState(
            generation_id, settings, catalog, manifest, job_record, step_counters.global_step
        )
        reasons = (response.corruption_reason for response in responses)
        return state, next(filter(None, reasons), "")
