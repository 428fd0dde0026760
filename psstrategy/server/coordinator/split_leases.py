"""The `DeclareSource` and `LeaseSplits` RPCs."""

import asyncio

from psstrategy.consistency.splits.loops import SourceLoop
from psstrategy.server.coordinator.generation import Generation
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.consistency import decode_loop_id
from psstrategy.transport.messages.splits import (
    decode_entries,
    decode_source_spec,
    encode_split_lease,
)

_POLL_INTERVAL_SECONDS = 0.5


def declare_source(
    generation: Generation, request: pb.DeclareSourceRequest
) -> pb.DeclareSourceResponse:
    changed_entry_ids = generation.membership.sources.declare_loop(
        request.session.rank, decode_loop_id(request.loop_id), decode_source_spec(request.spec)
    )
    generation.progress.record_activity()
    return pb.DeclareSourceResponse(changed_entry_ids=changed_entry_ids)


def lease_splits(generation: Generation, request: pb.LeaseSplitsRequest) -> pb.LeaseSplitsResponse:
    rank, loop = request.session.rank, generation.membership.sources.current
    if loop is None or not loop.has_worker(rank):
        raise ValueError(f"worker {rank} requested splits outside a loop")
    ledger, response = loop.ledger, pb.LeaseSplitsResponse()
    generation.progress.record_activity()
    ledger.record_applied(request.empty_ranges)
    if request.new_entries:
        response.changed_entry_ids.extend(loop.update_listing(decode_entries(request.new_entries)))
        generation.cuts.request_cut()
    if request.action == pb.LeaseSplitsRequest.LEASE:
        response.lease.CopyFrom(encode_split_lease(ledger.lease(rank)))
    elif request.action == pb.LeaseSplitsRequest.POLL:
        response.should_return = ledger.should_return(rank)
    elif request.action == pb.LeaseSplitsRequest.RETURN:
        ledger.return_ranges(rank, request.returned_ranges)
        generation.cuts.request_cut()
    else:
        loop.mark_idle(rank)
        if loop.is_following and not loop.is_poll_scheduled:
            loop.is_poll_scheduled = True
            generation.tasks.start_task(_request_poll_later(generation, loop))
    response.has_work = ledger.has_work(rank)
    return response


async def _request_poll_later(generation: Generation, loop: SourceLoop) -> None:
    """An idle worker waits at `LOOP_END` and does not sleep, so that it blocks no round."""
    await asyncio.sleep(min(_POLL_INTERVAL_SECONDS, generation.settings.rpc_timeout_seconds / 4))
    loop.request_poll()
    generation.cuts.request_cut()
