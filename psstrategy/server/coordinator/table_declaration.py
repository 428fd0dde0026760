"""The `DeclareTable` RPC: adds a table to the shards, and elects the worker that initializes it."""

import time
from collections.abc import Container

from psstrategy.errors import JobTimeoutError, MismatchError
from psstrategy.server.coordinator.catalog import CatalogEntry
from psstrategy.server.coordinator.generation import Generation
from psstrategy.server.coordinator.shard_group import ShardGroup
from psstrategy.server.ranks import format_awaited_ranks
from psstrategy.tables import SparseSpec
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.tables import decode_table_spec, encode_dense_slice
from psstrategy.transport.rpc import methods

_MIN_POLL_INTERVAL_SECONDS = 0.001
_MAX_POLL_INTERVAL_SECONDS = 0.05


async def declare_table(
    generation: Generation, shards: ShardGroup, request: pb.DeclareTableRequest
) -> pb.DeclareTableResponse:
    await generation.progress_reader.refresh_progress()
    global_step = generation.progress.counters.global_step
    entry = await generation.catalog.declare_table(decode_table_spec(request.spec), global_step)
    generation.workers.get_connected(request.session)  # A fenced initializer may be replaced.
    entry.is_initialized |= request.has_initialized
    _validate_initial_rows(entry, request)
    if not entry.is_on_shards:
        await _add_to_shards(generation, shards, entry)
    must_initialize = await _elect_initializer(generation, entry, request.session)
    if request.is_before_training and request.session.rank == 0 and not must_initialize:
        generation.catalog.initial_table_names.add(entry.spec.name)
    return pb.DeclareTableResponse(
        table_id=entry.table_id,
        slices=map(encode_dense_slice, entry.slices),
        must_initialize=must_initialize,
        is_new=entry.declaration_step == global_step and not entry.warm_start_match.source_spec,
        warm_start_notes=entry.warm_start_match.notes,
    )


def _validate_initial_rows(entry: CatalogEntry, request: pb.DeclareTableRequest) -> None:
    """A worker without `initial_rows` would otherwise use the table before they are written."""
    if entry.has_initial_rows is None:
        entry.has_initial_rows = request.has_initial_rows
    elif entry.has_initial_rows != request.has_initial_rows and not entry.is_restored:
        raise MismatchError(
            f"table {entry.spec.name!r}: only some workers pass initial_rows: pass it on every "
            "worker; only one of them calls it"
        )


async def _add_to_shards(generation: Generation, shards: ShardGroup, entry: CatalogEntry) -> None:
    is_loaded = entry.warm_start_match.source_spec is not None
    reference = generation.catalog.warm_start.get_reference() if is_loaded else None
    requests = [
        pb.AddTableRequest(generation=generation.id, table=assignment, warm_start=reference)
        for assignment in entry.build_assignments(shards.shard_count)
    ]
    await generation.tasks.run_task(shards.scatter_requests(methods.ADD_TABLE, requests))
    entry.is_on_shards = True
    starts_empty = isinstance(entry.spec, SparseSpec) and not entry.has_initial_rows
    entry.is_initialized |= is_loaded or starts_empty


async def _elect_initializer(
    generation: Generation, entry: CatalogEntry, session: pb.SessionId
) -> bool:
    """Return False once the table is initialized, or True if the caller must initialize it."""
    timeout_seconds = generation.settings.rpc_timeout_seconds
    deadline, interval_seconds = time.monotonic() + timeout_seconds, _MIN_POLL_INTERVAL_SECONDS
    pushing_ranks: Container[int] = ()
    while not entry.is_initialized:
        generation.workers.get_connected(session)
        awaited_ranks = _list_preferred_ranks(generation, entry, session.rank, pushing_ranks)
        if not awaited_ranks:
            had_initializer = entry.initializer not in (None, (session.rank, session.incarnation))
            entry.initializer = session.rank, session.incarnation
            entry.initializer_activity_time = time.monotonic()
            generation.progress.record_activity()
            if had_initializer:  # Fence it, so that none of its slices is written later.
                await generation.cuts.wait_for_cut()
            return True
        if time.monotonic() > max(deadline, entry.initializer_activity_time + timeout_seconds):
            raise JobTimeoutError(
                f"worker {session.rank} waited {timeout_seconds:g} s for "
                f"{format_awaited_ranks(awaited_ranks)} to declare table {entry.spec.name!r}"
            )
        await generation.tasks.sleep(interval_seconds)
        interval_seconds = min(2 * interval_seconds, _MAX_POLL_INTERVAL_SECONDS)
        if generation.policy.uses_rounds and not entry.is_initialized:
            pushing_ranks = await generation.shard_monitor.read_pending_pushes()
    return False


def _list_preferred_ranks(
    generation: Generation, entry: CatalogEntry, rank: int, pushing_ranks: Container[int]
) -> list[int]:
    """Return the ranks that take precedence over `rank` as the table's initializer.

    With rounds the lowest rank does, so that a rerun is bitwise identical. A worker that is
    waiting or pushing has passed the point where it would have declared the table.
    """
    if entry.initializer:
        initializer_rank, incarnation = entry.initializer
        if not generation.workers.get_record(incarnation).departure:
            return [] if initializer_rank == rank else [initializer_rank]
    if not generation.policy.uses_rounds:
        return []
    return [
        member.rank
        for member in generation.membership.list_members()
        if member.rank < rank and member.is_active and member.rank not in pushing_ranks
    ]
