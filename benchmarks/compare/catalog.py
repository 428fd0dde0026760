"""The systems that can be measured, and the requirements of each."""

from dataclasses import dataclass, field, replace
from typing import Literal

from benchmarks.compare.workloads import WORKLOADS

_LARGE_DENSE_WORKLOADS = ("dense-4MB", "dense-64MB")
_DENSE_WORKLOADS = (*_LARGE_DENSE_WORKLOADS, "dense-many")
_TRANSFER_WORKLOADS = (*_DENSE_WORKLOADS, "sparse-512", "sparse-4096")
_COLLECTION_WORKLOADS = ("tables-26", "bags-26")
_SERVER_WORKLOADS = tuple(name for name in WORKLOADS if name not in _COLLECTION_WORKLOADS)
_PADDLE_MERGE_COUNT = 12


@dataclass(frozen=True)
class SystemSpec:
    name: str
    module: str
    category: Literal["psstrategy", "peer", "limit"] = "peer"
    workload_names: tuple[str, ...] = _SERVER_WORKLOADS
    options: dict[str, str] = field(default_factory=dict)
    # The processes that the harness starts. A "driver" starts the others itself.
    processes: Literal["server and workers", "workers", "driver"] = "server and workers"
    min_worker_count: int = 1
    min_warmup_seconds: float = 0.0
    min_window_seconds: float = 0.0
    restarts_per_workload: bool = False
    # Whether a push may return before it is applied, so that a round is not a round trip.
    queues_pushes: bool = False
    # Whether it is a parameter server that sends every byte over TCP.
    uses_tcp: bool = False
    needs_isolation: bool = False
    requirements: tuple[str, ...] = ()
    requirements_without_dependencies: tuple[str, ...] = ()
    shares_torch: bool = False


_TORCH_RPC = SystemSpec("torch-rpc", "torch_rpc")
PEERS = {
    system.name: system
    for system in (
        _TORCH_RPC,
        replace(_TORCH_RPC, name="torch-rpc-tcp", options={"transport": "tcp"}, uses_tcp=True),
        SystemSpec(
            "gloo",
            "gloo",
            workload_names=("start-up", *_DENSE_WORKLOADS),
            processes="workers",
            min_worker_count=2,
        ),
        SystemSpec(
            "torchrec",
            "torchrec_sharded",
            workload_names=_COLLECTION_WORKLOADS,
            processes="workers",
            restarts_per_workload=True,
            needs_isolation=True,
            requirements=(
                *("fbgemm-gpu-cpu==1.8.0", "torchmetrics==1.0.3"),
                *("tensordict", "tqdm", "pyre-extensions"),
            ),
            # It depends on the CUDA build of FBGEMM.
            requirements_without_dependencies=("torchrec==1.8.0",),
            shares_torch=True,
        ),
        SystemSpec(
            "ray",
            "ray_actors",
            processes="driver",
            # Ray is slow until every page of its object store has been faulted in.
            min_warmup_seconds=8.0,
            needs_isolation=True,
            requirements=("ray==2.61.*",),
            shares_torch=True,
        ),
        SystemSpec(
            "tensorflow",
            "tensorflow_server",
            uses_tcp=True,
            needs_isolation=True,
            requirements=("tensorflow-cpu==2.22.*", "psutil"),
        ),
        SystemSpec(
            "paddle",
            "paddle_fleet",
            # Each window ends with flushes that sleep for 0.1 s.
            min_window_seconds=3.5,
            restarts_per_workload=True,
            queues_pushes=True,
            uses_tcp=True,
            needs_isolation=True,
            # Later releases of Paddle have no parameter server compiled in.
            requirements=(
                *("paddlepaddle==2.6.2", "numpy==1.26.4", "protobuf==4.25.3"),
                *("setuptools", "psutil"),
            ),
        ),
    )
}
LIMITS = (
    SystemSpec("memory copy", "memory_copy", "limit", _TRANSFER_WORKLOADS, processes="workers"),
    SystemSpec("raw gRPC stream", "grpc_stream", "limit", _TRANSFER_WORKLOADS),
    SystemSpec("compute alone", "compute_only", "limit", ("ctr",), processes="workers"),
)


def make_psstrategy_spec(
    mode: str, wire_dtype: str, transport: str, merge_count: int = 1
) -> SystemSpec:
    labels = [label for label in (mode, transport, wire_dtype) if label not in ("auto", "float32")]
    options = {"mode": mode, "wire_dtype": wire_dtype, "transport": transport}
    if merge_count > 1:
        labels.append("merged")
        options["merge_count"] = str(merge_count)
    if mode == "geo":
        # Geo's rounds are local to the worker, so only its training speed is comparable.
        workload_names: tuple[str, ...] = ("ctr",)
    elif transport == "auto":
        workload_names = _SERVER_WORKLOADS
    else:
        workload_names = (*_TRANSFER_WORKLOADS, "ctr")
    return SystemSpec(
        " ".join(["psstrategy", *labels]),
        "psstrategy_job",
        "psstrategy",
        workload_names,
        options,
        processes="driver",
        # A job keeps its tables, and those of one workload must not slow down the next.
        restarts_per_workload=True,
        queues_pushes=mode in ("async", "geo"),
        uses_tcp=transport != "auto",
    )


def list_psstrategy_variants(
    modes: list[str], wire_dtype: str | None, transports: list[str]
) -> list[SystemSpec]:
    """Return one system per mode and transport, and further variants.

    If `wire_dtype` is None, the large dense workloads also run over TCP in bfloat16. Async's
    dense workloads also run with merged pushes, which is Paddle's default. The collection
    workloads run in sync, as TorchRec does.
    """
    systems = [
        make_psstrategy_spec(mode, wire_dtype or "float32", transport)
        for transport in transports
        for mode in modes
    ]
    if modes and not wire_dtype and "tcp" in transports:
        system = make_psstrategy_spec(modes[0], "bfloat16", "tcp")
        systems.append(replace(system, workload_names=_LARGE_DENSE_WORKLOADS))
    if "async" in modes:
        for transport in transports:
            system = make_psstrategy_spec(
                "async", wire_dtype or "float32", transport, _PADDLE_MERGE_COUNT
            )
            systems.append(replace(system, workload_names=_DENSE_WORKLOADS))
    if modes and "auto" in transports:
        system = make_psstrategy_spec("sync", wire_dtype or "float32", "auto")
        systems += [
            replace(
                system,
                name=f"{system.name} {interface}",
                module="psstrategy_collection",
                workload_names=_COLLECTION_WORKLOADS,
                options=system.options | {"interface": interface},
            )
            for interface in ("collection", "modules")
        ]
    return systems
