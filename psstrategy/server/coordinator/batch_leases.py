"""The `LeaseBatches` RPC."""

from itertools import chain

from psstrategy.consistency.batch_size import BatchSizeController
from psstrategy.consistency.leases import SampleLedger
from psstrategy.server.coordinator.generation import Generation
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.consistency import encode_batch_plan
from psstrategy.transport.messages.noise import encode_noise

_MAX_LEASED_BATCH_COUNT = 4096
# The noise is sampled in every round after a change of the batch size, and less often later.
_MIN_STABLE_STEP_COUNT = 32
_STABLE_SAMPLING_INTERVAL = 4
_SAMPLED_ROUND_COUNT = 128


async def lease_batches(
    generation: Generation, request: pb.LeaseBatchesRequest
) -> pb.LeaseBatchesResponse:
    rank = request.session.rank
    ledger = _get_ledger(generation, request.session)
    if (controller := ledger.batch_size_controller) and not ledger.has_unleased_batches(rank):
        await _update_controller(generation, controller)
        ledger = _get_ledger(generation, request.session)
    batch_count = min(request.batch_count, _MAX_LEASED_BATCH_COUNT)
    batches = ledger.lease_batches(rank, batch_count, generation.policy.uses_rounds)
    response = pb.LeaseBatchesResponse(sample_ranges=chain.from_iterable(batches))
    if controller:
        response.batch_plans.extend(map(encode_batch_plan, ledger.pop_batch_plans(rank)))
        response.reference_sample_count = controller.reference_sample_count
        response.is_only_worker = ledger.worker_count == 1
        if controller.noise:
            response.gradient_noise.CopyFrom(encode_noise(controller.noise))
    return response


def _get_ledger(generation: Generation, session: pb.SessionId) -> SampleLedger:
    generation.workers.get_connected(session)
    ledger = generation.membership.ledger
    if ledger is None or not ledger.has_worker(session.rank):
        raise ValueError(f"worker {session.rank} requested batches outside a loop")
    return ledger


async def _update_controller(generation: Generation, controller: BatchSizeController) -> None:
    """Give the controller the latest gradient noise and step times."""
    is_stable = controller.stable_step_count >= _MIN_STABLE_STEP_COUNT
    sampling_interval = _STABLE_SAMPLING_INTERVAL if is_stable else 1
    noise = await generation.shard_monitor.sample_noise(sampling_interval, _SAMPLED_ROUND_COUNT)
    controller.noise = noise or controller.noise
    await generation.progress_reader.refresh_progress()
