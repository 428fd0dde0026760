"""The records that the launcher has not yet polled. They outlive rollbacks."""

import logging
import time
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TypeVar

from google.protobuf.message import Message

from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.telemetry import encode_text
from psstrategy.transport.serialization import POLL_PAGE_BYTES

_MAX_RECORD_COUNT = 200_000
_INFO_EVENT_KINDS = ("joined", "left", "checkpoint")

Record = TypeVar("Record", bound=Message)

_logger = logging.getLogger("psstrategy")


class TelemetryBuffer:
    """Without a launcher nothing polls, so events are logged and only the last record is kept."""

    def __init__(self, has_launcher: bool) -> None:
        max_record_count = _MAX_RECORD_COUNT if has_launcher else 1
        self._steps: deque[pb.StepRecord] = deque(maxlen=max_record_count)
        self._timings: deque[pb.TimingRecord] = deque(maxlen=max_record_count)
        self._metrics: deque[pb.MetricsRecord] = deque(maxlen=max_record_count)
        self._events: deque[pb.Event] = deque(maxlen=max_record_count)
        self._has_launcher = has_launcher

    def record_steps(self, steps: Iterable[pb.StepRecord]) -> None:
        # A submessage keeps its whole parent in memory, so copy the steps out of their report.
        self._steps.extend(pb.PollResponse(steps=steps).steps)

    def record_timings(self, record: pb.TimingRecord) -> None:
        self._timings.append(record)

    def record_metrics(self, rank: int, user_metrics: Iterable[pb.UserMetrics]) -> None:
        timestamp = time.time()
        self._metrics.extend(
            pb.MetricsRecord(metrics=metrics, timestamp=timestamp, rank=rank)
            for metrics in user_metrics
        )

    def record_event(self, kind: str, message: str, server_index: int | None = None) -> None:
        self._events.append(
            pb.Event(
                timestamp=time.time(),
                kind=kind,
                message=encode_text(message),
                server_index=server_index,
            )
        )
        if not self._has_launcher:
            _logger.log(logging.INFO if kind in _INFO_EVENT_KINDS else logging.WARNING, message)

    def pop_records(self, status: pb.JobStatus) -> pb.PollResponse:
        """The oldest records, up to and including the one that reaches `POLL_PAGE_BYTES`."""
        page_bytes = 0

        def pop_until_full(records: deque[Record]) -> Iterator[Record]:
            nonlocal page_bytes
            while records and page_bytes < POLL_PAGE_BYTES:
                page_bytes += records[0].ByteSize()
                yield records.popleft()

        return pb.PollResponse(
            status=status,
            events=pop_until_full(self._events),
            steps=pop_until_full(self._steps),
            timings=pop_until_full(self._timings),
            metrics=pop_until_full(self._metrics),
        )
