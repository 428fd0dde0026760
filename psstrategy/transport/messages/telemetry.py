"""Steps, timings, metrics and events, with the keys that run records use."""

from collections.abc import Mapping
from typing import Any

from psstrategy.transport.generated import psstrategy_pb2 as pb

StepRow = tuple[int, float | None, float, float, int]
"""The global step, its loss, the job's sample count, the timestamp and the staleness."""


def encode_text(text: str) -> str:
    """Protobuf rejects the surrogates that stand for a path's non-UTF-8 bytes."""
    return text.encode(errors="backslashreplace").decode()


def encode_step(row: StepRow) -> pb.StepRecord:
    global_step, loss, sample_count, timestamp, staleness = row
    return pb.StepRecord(
        global_step=global_step,
        loss=loss,
        sample_count=sample_count,
        timestamp=timestamp,
        staleness=staleness,
    )


def decode_step(message: pb.StepRecord) -> list[Any]:
    return [
        message.global_step,
        message.loss if message.HasField("loss") else None,
        round(message.sample_count),
        message.timestamp,
        message.staleness,
    ]


def decode_phase_seconds(message: pb.PhaseSeconds) -> dict[str, float]:
    return {
        "data": message.data,
        "compute": message.compute,
        "transfer": message.transfer,
        "wait": message.wait,
    }


def decode_timing_record(message: pb.TimingRecord) -> dict[str, Any]:
    timings = message.timings
    sample_count = timings.sample_count
    noise = message.gradient_noise if message.HasField("gradient_noise") else None
    return {
        "steps": timings.step_count,
        "samples": int(sample_count) if sample_count.is_integer() else sample_count,
        **decode_phase_seconds(timings.phase_seconds),
        "bytes": timings.transferred_bytes,
        "batch_size": timings.batch_size,
        "fold": timings.accumulation_steps,
        "cpu": timings.cpu_seconds,
        "time": message.timestamp,
        "rank": message.rank,
        "workers": message.worker_count,
        "servers": message.server_count,
        "nodes": message.host_count,
        "gradient_sqr": noise.squared_norm if noise else None,
        "gradient_variance": noise.variance if noise else None,
    }


def encode_user_metrics(global_step: int, value_per_name: Mapping[str, float]) -> pb.UserMetrics:
    values = [
        pb.UserMetrics.Metric(name=encode_text(name), value=value)
        for name, value in value_per_name.items()
    ]
    return pb.UserMetrics(global_step=global_step, values=values)


def decode_metrics_record(message: pb.MetricsRecord) -> dict[str, Any]:
    return {
        "step": message.metrics.global_step,
        "values": {metric.name: metric.value for metric in message.metrics.values},
        "time": message.timestamp,
        "rank": message.rank,
    }


def decode_event(message: pb.Event) -> dict[str, Any]:
    event: dict[str, Any] = {
        "time": message.timestamp,
        "kind": message.kind,
        "message": message.message,
    }
    if message.kind == "server_lost":
        event["server"] = message.server_index if message.HasField("server_index") else None
    return event
