"""Starting and supervising a job on this machine, over ssh or on Ray. See docs/running.md."""

from psstrategy.launch.arguments import job_spec, parse_args
from psstrategy.launch.hostfile import filter_resources, read_hostfile
from psstrategy.launch.job import run_job
from psstrategy.launch.run_directory import read_status, request_workers
from psstrategy.launch.spec import JobSpec, Outcome

__all__ = [
    "JobSpec",
    "Outcome",
    "filter_resources",
    "job_spec",
    "parse_args",
    "read_hostfile",
    "read_status",
    "request_workers",
    "run_job",
]
