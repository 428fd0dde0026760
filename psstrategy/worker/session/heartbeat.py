"""The stream that shows the coordinator that this worker is alive."""

import threading
import time
from collections.abc import Iterator
from queue import Empty, SimpleQueue

from psstrategy.retry import RetryPolicy, call_with_retries
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.rpc import methods
from psstrategy.transport.rpc.channel import Channel, ClientStream
from psstrategy.transport.rpc.status import STREAM_ERRORS, decode_status, is_connection_loss
from psstrategy.worker.session.heartbeat_builder import HeartbeatBuilder
from psstrategy.worker.session.watchdog import SessionWatchdog

_HEARTBEAT_INTERVAL_SECONDS = 0.25
_RECONNECT_TIMEOUT_SECONDS = 0.5
_RETRY_DELAY_SECONDS = 0.02
_ACKNOWLEDGEMENT_TIMEOUT_SECONDS = 5.0

_RequestQueue = SimpleQueue[pb.HeartbeatRequest | None]


class HeartbeatClient:
    """Sends heartbeats from a thread, and reports responses, delays and errors to `watchdog`."""

    def __init__(
        self,
        channel: Channel,
        session_id: pb.SessionId,
        builder: HeartbeatBuilder,
        watchdog: SessionWatchdog,
    ) -> None:
        self._channel, self._session_id = channel, session_id
        self._builder, self._watchdog = builder, watchdog
        self._has_built_final_heartbeat = False
        self._builder_lock = threading.Lock()
        self._closed_event, self._acknowledged_event = threading.Event(), threading.Event()
        self._acknowledged_event.set()
        self._stream: ClientStream[pb.HeartbeatResponse] | None = None
        self._last_alive_time = time.monotonic()
        self._thread = threading.Thread(target=self._run_thread, name="heartbeat", daemon=True)
        self._thread.start()

    def build_final_heartbeat(self) -> pb.HeartbeatRequest:
        """The stream stays open, but sends no more heartbeats."""
        with self._builder_lock:
            self._has_built_final_heartbeat = True
        # The coordinator drops a heartbeat, with its metrics, that arrives after the final one.
        self._acknowledged_event.wait(_ACKNOWLEDGEMENT_TIMEOUT_SECONDS)
        return self._builder.build_heartbeat(self._session_id)

    def close(self) -> None:
        self._closed_event.set()
        if self._stream:
            self._stream.cancel()
        self._thread.join()

    def _run_thread(self) -> None:
        retry_policy = RetryPolicy(self._should_reconnect, _RETRY_DELAY_SECONDS)
        try:
            call_with_retries(self._run_stream, retry_policy)
        except STREAM_ERRORS as error:
            self._watchdog.abort_session(decode_status(error, self._channel.server_name))

    def _should_reconnect(self, error: Exception) -> bool:
        return (
            is_connection_loss(error)
            and time.monotonic() - self._last_alive_time < _RECONNECT_TIMEOUT_SECONDS
            and not self._closed_event.is_set()
        )

    def _iter_requests(self, requests: _RequestQueue) -> Iterator[pb.HeartbeatRequest]:
        """Runs on a gRPC thread. It counts timeouts, so that a pause of this process is ignored."""
        waited_seconds = 0
        while True:
            try:
                request, waited_seconds = requests.get(timeout=1), 0
            except Empty:
                waited_seconds += not self._has_built_final_heartbeat
                self._watchdog.handle_missing_heartbeat(waited_seconds)
                continue
            if request is None:
                return
            yield request

    def _run_stream(self) -> None:
        requests: _RequestQueue = SimpleQueue()
        stream = self._channel.open_stream(methods.HEARTBEAT, self._iter_requests(requests))
        self._stream, stream_ended_event = stream, threading.Event()
        stream.add_done_callback(stream_ended_event.set)
        try:
            while not self._closed_event.is_set():
                with self._builder_lock:
                    if self._has_built_final_heartbeat:
                        break
                    self._acknowledged_event.clear()
                    requests.put(self._builder.build_heartbeat(self._session_id))
                response = stream.read()
                self._acknowledged_event.set()
                self._watchdog.handle_heartbeat(response)
                if response.force_state_report:
                    self._builder.force_state_report()
                stream_ended_event.wait(_HEARTBEAT_INTERVAL_SECONDS)
                self._last_alive_time = time.monotonic()
            self._closed_event.wait()
        finally:
            self._acknowledged_event.set()
            requests.put(None)
            stream.cancel()
