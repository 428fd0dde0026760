"""Assigns servers and workers to the hosts and slots of a job, without contacting any host."""

from collections import Counter
from typing import NamedTuple

from psstrategy.errors import JobError
from psstrategy.launch.agent.daemon import GPU_VARIABLE, select_gpu
from psstrategy.launch.backends.ssh import uses_ssh
from psstrategy.launch.spec import JobSpec


class HostSlot(NamedTuple):
    host_name: str
    gpu_index: int | None  # None if the job has no slots, so that every GPU stays visible.


def resolve_gpu(spec: JobSpec, host_name: str, gpu_index: int) -> str:
    """The `CUDA_VISIBLE_DEVICES` of a slot, assuming that a remote host sets none of its own."""
    is_remote = uses_ssh(host_name, spec)
    visible_devices = spec.env.get(GPU_VARIABLE) if is_remote else spec.get_variable(GPU_VARIABLE)
    return select_gpu(visible_devices, gpu_index)


def list_usable_slots(spec: JobSpec) -> list[HostSlot]:
    """Omits slots whose GPU is hidden, and raises `ValueError` if an initial worker needs one."""
    slots: list[HostSlot] = []
    for host_name, gpu_indices in (spec.hosts or {}).items():
        for gpu_index in gpu_indices:
            try:
                resolve_gpu(spec, host_name, gpu_index)
            except ValueError as error:
                if len(slots) < spec.workers:
                    raise ValueError(f"on {host_name}: {error}") from None
            else:
                slots.append(HostSlot(host_name, gpu_index))
    return slots


class SlotAllocator:
    """Servers are assigned to hosts round-robin. A worker gets the first least-used slot."""

    def __init__(self, spec: JobSpec) -> None:
        self._server_count = spec.servers
        self._slots = list_usable_slots(spec) or [HostSlot("localhost", None)]
        self.host_names = list(dict.fromkeys(slot.host_name for slot in self._slots))
        self._slots_by_rank: dict[int, HostSlot] = {}

    def get_server_hosts(self) -> list[str]:
        host_count = len(self.host_names)
        return [self.host_names[index % host_count] for index in range(self._server_count)]

    def allocate_slot(self, rank: int) -> HostSlot:
        """The slot that the worker already has, or a new one."""
        if rank not in self._slots_by_rank:
            worker_counts = Counter(self._slots_by_rank.values())
            self._slots_by_rank[rank] = min(self._slots, key=worker_counts.__getitem__)
        return self._slots_by_rank[rank]

    def release_slot(self, rank: int) -> None:
        self._slots_by_rank.pop(rank, None)

    def count_processes(self, host_name: str) -> int:
        worker_hosts = [slot.host_name for slot in self._slots_by_rank.values()]
        return [*self.get_server_hosts(), *worker_hosts].count(host_name)

    def remove_host(self, host_name: str) -> None:
        self.host_names = [name for name in self.host_names if name != host_name]
        self._slots = [slot for slot in self._slots if slot.host_name != host_name]
        self._slots_by_rank = {
            rank: slot for rank, slot in self._slots_by_rank.items() if slot.host_name != host_name
        }
        if not self.host_names:
            raise JobError("all hosts of the job are lost")
