"""The result of a poll, with the keys that status.json and run records use."""

import json
from typing import Any

from google.protobuf.message import Message

from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages import telemetry


def decode_poll_response(message: pb.PollResponse) -> dict[str, Any]:
    return {
        "status": _decode_job_status(message.status),
        "steps": list(map(telemetry.decode_step, message.steps)),
        "timings": list(map(telemetry.decode_timing_record, message.timings)),
        "metrics": list(map(telemetry.decode_metrics_record, message.metrics)),
        "events": list(map(telemetry.decode_event, message.events)),
    }


def _decode_job_status(message: pb.JobStatus) -> dict[str, Any]:
    checkpoint = message.latest_checkpoint
    return {
        "generation": message.generation,
        "first_step": message.first_step,
        "step": message.global_step,
        "samples": round(message.sample_count),
        "loss": _get_optional(message, "loss"),
        "mode": _get_optional(message, "mode"),
        "fold": message.accumulation_steps or 1,
        "batch_size": _get_optional(message, "batch_size"),
        "noise_scale": _get_optional(message, "noise_scale"),
        "cores": _get_optional(message, "core_count"),
        "total_samples": _get_optional(message, "total_sample_count"),
        "done_samples": _get_optional(message, "completed_sample_count"),
        "fraction_done": _get_optional(message, "fraction_done"),
        "checkpoint": (
            {"name": checkpoint.name, "step": checkpoint.global_step, "time": checkpoint.timestamp}
            if message.HasField("latest_checkpoint")
            else None
        ),
        "servers": list(map(_decode_server_stats, message.servers)),
        "workers": list(map(_decode_worker_status, message.workers)),
        "state": message.state,
        "error": message.failure_reason,
        "strategy": json.loads(message.strategy_document) if message.strategy_document else None,
    }


def _decode_server_stats(message: pb.ServerStats) -> dict[str, Any]:
    has_noise = message.HasField("noise_estimate")
    return {
        "index": message.server_index,
        "address": message.address,
        "pid": message.pid,
        "host": message.host,
        "state": "up",
        "memory_bytes": message.memory_bytes,
        "peak_memory_bytes": message.peak_memory_bytes,
        "busy_seconds": message.busy_seconds,
        "stalled_seconds": message.stalled_seconds,
        "cpu_seconds": message.cpu_seconds,
        "cores": message.core_count,
        "gradient": _decode_noise_estimate(message.noise_estimate) if has_noise else None,
        "bytes_in": message.received_bytes,
        "bytes_out": message.sent_bytes,
        "tables": {
            table.name: {"rows": table.usage.row_count, "bytes": table.usage.size_bytes}
            for table in message.tables
        },
    }


def _decode_noise_estimate(message: pb.ShardNoiseEstimate) -> dict[str, Any]:
    noise = message.noise
    return {
        "noise": [noise.squared_norm, noise.variance, noise.standard_error],
        "whole": message.covers_whole_model,
        "samples_per_weight": message.samples_per_weight,
    }


def _decode_worker_status(message: pb.WorkerStatus) -> dict[str, Any]:
    return {
        "rank": message.rank,
        "pid": _get_optional(message, "pid"),
        "host": _get_optional(message, "host"),
        "state": message.state,
        "waiting_at": _get_optional(message, "waiting_at"),
        "waiting_for": list(message.awaited_ranks),
        "steps": message.step_count,
        "samples": round(message.sample_count),
        "peak_memory_bytes": message.peak_memory_bytes,
        "seconds": telemetry.decode_phase_seconds(message.phase_seconds),
    }


def _get_optional(message: Message, field_name: str) -> Any:
    return getattr(message, field_name) if message.HasField(field_name) else None
