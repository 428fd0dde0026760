"""The calls and plans of evaluation passes."""

from psstrategy.consistency.splits.evaluation import (
    EvaluationCall,
    EvaluationId,
    EvaluationPlan,
    EvaluationRound,
)
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.consistency import decode_loop_id, encode_loop_id
from psstrategy.transport.messages.splits import decode_entries, encode_entries


def encode_plan(plan: EvaluationPlan) -> pb.EvaluationPlan:
    return pb.EvaluationPlan(
        plan_id=plan.plan_id,
        entries=encode_entries(plan.entries),
        rounds=[
            pb.EvaluationPlan.Round(lost_worker_ids=lost_ids, reader_worker_ids=reader_ids)
            for lost_ids, reader_ids in plan.rounds
        ],
    )


def decode_plan(message: pb.EvaluationPlan) -> EvaluationPlan:
    rounds = tuple(
        EvaluationRound(tuple(round_.lost_worker_ids), tuple(round_.reader_worker_ids))
        for round_ in message.rounds
    )
    return EvaluationPlan(message.plan_id, decode_entries(message.entries), rounds)


def encode_evaluation_call(
    session_id: pb.SessionId, call: EvaluationCall
) -> pb.DeclareEvaluationRequest:
    loop_id, source_digest, call_index = call.evaluation_id
    return pb.DeclareEvaluationRequest(
        session=session_id,
        loop_id=encode_loop_id(loop_id),
        source_digest=source_digest,
        call_index=call_index,
        worker_id=call.worker_id,
        plan=encode_plan(call.plan),
        previous_plan_id=call.previous_plan_id,
    )


def decode_evaluation_call(request: pb.DeclareEvaluationRequest) -> EvaluationCall:
    loop_id = decode_loop_id(request.loop_id)
    evaluation_id = EvaluationId(loop_id, request.source_digest, request.call_index)
    plan = decode_plan(request.plan)
    return EvaluationCall(evaluation_id, request.worker_id, plan, request.previous_plan_id)
