"""The `SaveCheckpoint` RPC of a worker."""

from psstrategy.server.coordinator.generation import Generation
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.consistency import decode_loop_id


async def save_for_worker(generation: Generation, request: pb.SaveCheckpointRequest) -> str:
    """Return the path of the checkpoint, or of the tag's directory."""
    checkpoints, next_loop_id = generation.checkpoints, decode_loop_id(request.next_loop_id)

    def is_replay() -> bool:
        return request.is_replay or generation.membership.has_begun_loop(next_loop_id)

    await checkpoints.save_checkpoint()
    if request.tag:
        return await checkpoints.save_tagged_checkpoint(request.tag, is_replay)
    return checkpoints.get_latest_path()
