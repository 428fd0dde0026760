"""The check that precedes copying a whole table into this process."""

import contextlib
from collections.abc import Iterator

_MIN_CHECKED_BYTES = 1 << 24
_COPY_COUNT = 2  # Chunks are concatenated, and results are converted or sorted.


@contextlib.contextmanager
def require_row_memory(row_count: int, dim: int) -> Iterator[None]:
    """Raise if the rows do not fit, before the block or when it fails to allocate."""
    required_bytes = _COPY_COUNT * row_count * (4 * dim + 8)
    message = (
        f"copying {row_count:,} rows of dim {dim} needs {required_bytes / 2**20:,.0f} MiB, which "
        "this process does not have: save the model with job.save(tag=...), or read the rows in "
        "chunks with optimizer.tables[name].iter_rows()"
    )
    if required_bytes >= _MIN_CHECKED_BYTES:
        from psstrategy.server.shard.memory_budget import measure_available_bytes

        if required_bytes > measure_available_bytes(None):
            raise RuntimeError(message)
    try:
        yield
    except MemoryError as error:
        raise RuntimeError(message) from error
