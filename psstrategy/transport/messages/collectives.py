"""Calls and results of collectives."""

from psstrategy.consistency.collectives.call import (
    GATHER,
    CollectiveCall,
    CollectiveId,
    CollectiveResult,
)
from psstrategy.consistency.collectives.reduction import REDUCE_OPERATIONS
from psstrategy.transport.generated import psstrategy_pb2 as pb


def encode_collective_call(call: CollectiveCall) -> pb.CollectiveCall:
    return pb.CollectiveCall(
        collective_id=_encode_id(call.collective_id),
        call_id=call.call_id,
        operation=call.operation,
        payload=call.payload,
        may_be_replay=call.may_be_replay,
    )


def decode_collective_call(message: pb.CollectiveCall) -> CollectiveCall:
    if message.operation not in (GATHER, *REDUCE_OPERATIONS):
        raise ValueError(f"malformed message: unknown operation {message.operation!r}")
    return CollectiveCall(
        _decode_id(message.collective_id),
        message.call_id,
        message.operation,
        message.payload,
        message.may_be_replay,
    )


def encode_collective_result(result: CollectiveResult) -> pb.CollectiveResult:
    return pb.CollectiveResult(
        collective_id=_encode_id(result.collective_id),
        operation=result.operation,
        call_id_per_rank=result.call_id_per_rank,
        payloads=result.payloads,
        absent_ranks=result.absent_ranks,
        error=result.error,
    )


def decode_collective_result(message: pb.CollectiveResult) -> CollectiveResult:
    return CollectiveResult(
        _decode_id(message.collective_id),
        message.operation,
        dict(sorted(message.call_id_per_rank.items())),
        tuple(message.payloads),
        tuple(message.absent_ranks),
        message.error,
    )


def _encode_id(collective_id: CollectiveId) -> pb.CollectiveId:
    position, is_outside_loop, call_index = collective_id
    return pb.CollectiveId(
        position=position, is_outside_loop=is_outside_loop, call_index=call_index
    )


def _decode_id(message: pb.CollectiveId) -> CollectiveId:
    return CollectiveId(tuple(message.position), message.is_outside_loop, message.call_index)
