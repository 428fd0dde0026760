"""The output of `--dry-run`."""

import shlex

from psstrategy.checkpoint.redaction import redact_url
from psstrategy.launch.backends.slots import SlotAllocator, resolve_gpu
from psstrategy.launch.backends.ssh import build_ssh_command, uses_ssh
from psstrategy.launch.redaction import redact_command
from psstrategy.launch.spec import JobSpec


def describe_plan(spec: JobSpec) -> str:
    """The plan of a job, computed without contacting any host."""
    if spec.tls_certificate:
        tls = f"TLS with {spec.tls_certificate}"
    else:
        tls = "no TLS" if spec.allow_plaintext else "TLS with a per-job certificate off loopback"
    checkpoints = "in the run directory" if spec.has_default_checkpoints else "none"
    lines = [
        f"script: {shlex.join(redact_command(spec))}",
        f"strategy: {spec.strategy.mode if spec.strategy else 'set by the script'}",
        f"checkpoints: {redact_url(spec.checkpoint_url or checkpoints)}",
        f"security: a per-job token, {tls}",
    ]
    if spec.init_url:
        exclusions = f", except {shlex.join(spec.init_exclude)}" if spec.init_exclude else ""
        lines.append(f"warm start: {redact_url(spec.init_url)}{exclusions}")
    lines += _describe_host_placement(spec) if spec.ray is None else _describe_ray_placement(spec)
    return "\n".join(lines)


def _describe_ray_placement(spec: JobSpec) -> list[str]:
    location = f"Ray at {redact_url(str(spec.ray))}"
    lines = [f"server {index}: {location}, spread over nodes" for index in range(spec.servers)]
    return lines + [f"worker {rank}: {location}" for rank in range(spec.workers)]


def _describe_host_placement(spec: JobSpec) -> list[str]:
    allocator = SlotAllocator(spec)
    lines = [f"server {index}: {name}" for index, name in enumerate(allocator.get_server_hosts())]
    for rank in range(spec.workers):
        host_name, gpu_index = allocator.allocate_slot(rank)
        lines.append(f"worker {rank}: {host_name}")
        if gpu_index is not None:
            lines[-1] += f", CUDA_VISIBLE_DEVICES={resolve_gpu(spec, host_name, gpu_index)}"
    for host_name in allocator.host_names:
        if allocator.count_processes(host_name) and uses_ssh(host_name, spec):
            lines.append(f"{host_name}: {shlex.join(build_ssh_command(host_name, spec))}")
    return lines
