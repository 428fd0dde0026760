"""The files of a run record, each named PREFIX_NAME. In a run directory PREFIX is "run".

A later format may add files, columns and keys. Changing the meaning of one requires a new
`FORMAT_VERSION`, and the reader must still read every earlier version.
"""

from pathlib import Path

FORMAT_VERSION = 1
PREFIX = "run"

LOSS = "loss.tsv"
MEMORY = "memory.tsv"
PARAMETERS = "parameters.json"
STEPS = "steps.tsv"
TIMINGS = "timings.tsv"
# These contain user text, which a spreadsheet could evaluate as a formula if they were TSV.
SERVERS = "servers.jsonl"
METRICS = "metrics.jsonl"
EVENTS = "events.jsonl"

FILES = (LOSS, MEMORY, STEPS, TIMINGS, SERVERS, METRICS, EVENTS, PARAMETERS)
PHASES = ("data", "compute", "transfer", "wait")
# Empty where unknown, and absent from older records.
OPTIONAL_TIMING_COLUMNS = ("cpu", "gradient_sqr", "gradient_variance")
COLUMNS = {
    LOSS: ("step", "loss", "iter_time"),
    MEMORY: ("rank_id", "memory"),
    STEPS: ("step", "samples", "time", "staleness", "has_loss"),
    TIMINGS: (
        *("time", "rank", "workers", "servers", "nodes", "batch_size", "fold", "steps", "samples"),
        *PHASES,
        "bytes",
        *OPTIONAL_TIMING_COLUMNS,
    ),
}
SERVER_METRICS = (
    *("index", "memory_bytes", "bytes_in", "bytes_out"),
    *("busy_seconds", "cpu_seconds", "stalled_seconds"),
)
MEGABYTE = 2**20


def get_file_path(prefix: Path, name: str) -> Path:
    return prefix.with_name(f"{prefix.name}_{name}")


def format_header(name: str) -> str:
    return "\t".join(COLUMNS[name]) + "\n" if name in COLUMNS else ""


def get_server_rank(index: int) -> int:
    """Return the `rank_id` of server `index`: -1, -2, ..., independent of the worker count."""
    return -1 - index


def format_rank(rank: int, is_native: bool) -> str:
    if not is_native:
        return f"rank {rank}"
    return f"server {-1 - rank}" if rank < 0 else f"worker {rank}"
