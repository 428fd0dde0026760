"""A Prometheus endpoint for a running job, updated from each poll of the coordinator."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

if TYPE_CHECKING:
    from prometheus_client import Metric

# Key in the status: (name, type, help).
_JOB_METRICS = {
    "step": ("step", "gauge", "Steps applied; decreases at a rollback"),
    "samples": ("samples", "gauge", "Samples trained; decreases at a rollback"),
    "loss": ("loss", "gauge", "The latest loss"),
    "noise_scale": ("gradient_noise_scale", "gauge", "In samples; known only in sync"),
}
_SERVER_METRICS = {
    "memory_bytes": ("server_memory_bytes", "gauge", "Resident memory"),
    "busy_seconds": ("server_busy_seconds", "counter", "Time spent serving"),
    "bytes_in": ("server_received_bytes", "counter", "Bytes received"),
    "bytes_out": ("server_sent_bytes", "counter", "Bytes sent"),
}
_TABLE_METRICS = {
    "rows": ("table_rows", "gauge", "Rows stored"),
    "bytes": ("table_bytes", "gauge", "Bytes stored"),
}
_WORKER_METRICS = {
    "steps": ("worker_steps", "counter", "Pushes made"),
    "samples": ("worker_samples", "counter", "Samples trained"),
    "peak_memory_bytes": ("worker_peak_memory_bytes", "gauge", "Peak resident memory"),
}
MetricSample = tuple[tuple[str, str, str], dict[str, Any], float | None]


class MetricsServer:
    """Serves `iter_samples()` at `url` from a thread. Port 0 selects a free `port`."""

    def __init__(
        self, host: str, port: int, iter_samples: Callable[[], Iterator[MetricSample]]
    ) -> None:
        try:
            from prometheus_client import CollectorRegistry, start_http_server
        except ImportError:
            raise ValueError(
                "the metrics endpoint needs an extra: pip install 'psstrategy[prometheus]'"
            ) from None
        if not 0 <= port < 2**16:
            raise ValueError(f"the metrics port must be from 0 to 65535, not {port}")
        self._sample_source = iter_samples
        registry = CollectorRegistry()
        registry.register(self)
        try:
            self._server, self._thread = start_http_server(port, host, registry)
        except OSError as error:
            raise OSError(f"cannot serve metrics on port {port}: {error.strerror}") from None
        self.port: int = self._server.server_port
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{self.port}/metrics"

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def collect(self) -> list["Metric"]:
        """The collector interface of prometheus-client."""
        from prometheus_client import Metric

        families: dict[str, Metric] = {}
        for (name, kind, description), labels, value in self._sample_source():
            if value is not None:
                name = f"psstrategy_{name}"
                family = families.setdefault(name, Metric(name, description, kind))
                suffix = "_total" if kind == "counter" else ""
                family.add_sample(
                    name + suffix, {key: str(label) for key, label in labels.items()}, value
                )
        return list(families.values())


class MetricsEndpoint(MetricsServer):
    """A job's metrics, on loopback since there is no authentication.

    Call `record_poll` from one thread.
    """

    def __init__(self, port: int) -> None:
        self._status: Mapping[str, Any] | None = None
        self._poll_time = 0.0
        self._staleness: float | None = None
        self._event_counts: Counter[str] = Counter()
        self._logged_values: dict[tuple[str, int], float] = {}
        super().__init__("127.0.0.1", port, self._iter_samples)

    def record_poll(self, poll: Mapping[str, Any] | None) -> None:
        """Record one result of `JobControl.poll`."""
        if poll is None:
            return
        self._poll_time = time.time()
        # Each value is replaced and never mutated, so a scrape needs no lock.
        self._status = poll["status"]
        self._event_counts = self._event_counts + Counter(event["kind"] for event in poll["events"])
        self._logged_values = self._logged_values | {
            (name, entry["rank"]): value
            for entry in poll["metrics"]
            for name, value in entry["values"].items()
        }
        if steps := poll["steps"]:
            self._staleness = sum(row[4] or 0 for row in steps) / len(steps)

    def _iter_samples(self) -> Iterator[MetricSample]:
        yield ("poll_timestamp_seconds", "gauge", "Time of the latest poll"), {}, self._poll_time
        if (status := self._status) is None:
            return
        yield ("state", "gauge", "1 for the job's state"), {"state": status["state"]}, 1
        yield from _select_samples(_JOB_METRICS, {}, status)
        yield ("staleness", "gauge", "Mean staleness of the latest steps"), {}, self._staleness
        checkpoint_time = (status.get("checkpoint") or {}).get("time")
        yield (
            ("checkpoint_timestamp_seconds", "gauge", "The latest checkpoint's time"),
            {},
            checkpoint_time,
        )
        for kind, count in self._event_counts.items():
            yield ("events", "counter", "Joins, faults and checkpoints"), {"kind": kind}, count
        for (name, rank), value in self._logged_values.items():
            yield ("logged", "gauge", "Values from job.log"), {"name": name, "rank": rank}, value
        for server in status["servers"]:
            labels = {"server": server["index"]}
            yield (
                ("server_up", "gauge", "1 if the server responds"),
                labels,
                int(server["state"] == "up"),
            )
            yield from _select_samples(_SERVER_METRICS, labels, server)
            for name, table in (server.get("tables") or {}).items():
                yield from _select_samples(_TABLE_METRICS, labels | {"table": name}, table)
        for worker in status["workers"]:
            labels = {"rank": worker["rank"]}
            state_labels = labels | {"state": worker["state"]}
            yield ("worker_state", "gauge", "1 for the worker's state"), state_labels, 1
            yield from _select_samples(_WORKER_METRICS, labels, worker)
            for phase, seconds in (worker.get("seconds") or {}).items():
                phase_labels = labels | {"phase": phase}
                yield ("worker_seconds", "counter", "Time in each phase"), phase_labels, seconds


def _select_samples(
    families: Mapping[str, tuple[str, str, str]], labels: dict[str, Any], values: Mapping[str, Any]
) -> Iterator[MetricSample]:
    return ((family, labels, values.get(key)) for key, family in families.items())
