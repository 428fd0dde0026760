"""A worker's writes of rows that no checkpoint is known to have, to resend after a rollback.

An import makes many writes, and a checkpoint after each would take far longer than the import.
The rows are kept in a temporary file that has no name, so a killed worker leaves nothing behind.
"""

import contextlib
import tempfile
from typing import IO, NamedTuple

import numpy as np

from psstrategy.consistency.row_writes import RowWriteKind
from psstrategy.worker.rows.row_write import RowBatch, RowWriteHeader
from psstrategy.worker.rows.sender import send_write
from psstrategy.worker.session.session import WorkerSession
from psstrategy.worker.table_handles import SparseTable

MAX_LOG_BYTES = 1 << 30
_MAX_ENTRY_COUNT = 10_000


class _LogEntry(NamedTuple):
    header: RowWriteHeader
    table: SparseTable
    kind: RowWriteKind
    offset: int
    shape: tuple[int, ...]
    """Of the values, which follow the ids."""


class RowWriteLog:
    def __init__(self) -> None:
        self._file: IO[bytes] | None = None
        self._entries: list[_LogEntry] = []
        self._size_bytes = 0

    def __bool__(self) -> bool:
        return bool(self._entries)

    def try_append(self, batch: RowBatch, header: RowWriteHeader) -> bool:
        """Return False if the log or its disk is full. The write then needs a checkpoint."""
        size_bytes = self._size_bytes + batch.size_bytes
        if size_bytes > MAX_LOG_BYTES or len(self._entries) >= _MAX_ENTRY_COUNT:
            return False
        try:
            self._file = self._file or tempfile.TemporaryFile(prefix="psstrategy-")  # noqa: SIM115
            self._file.seek(self._size_bytes)
            self._file.write(batch.ids.data)
            for _, values in batch.iter_chunks():
                self._file.write(values.reshape(-1).data)
            self._file.flush()
        except OSError:
            return False
        entry = _LogEntry(header, batch.table, batch.kind, self._size_bytes, batch.values.shape)
        self._entries.append(entry)
        self._size_bytes = -(-size_bytes // 8) * 8  # The next ids are aligned.
        return True

    def resend_writes(self, session: WorkerSession) -> None:
        """The coordinator ignores those that the job still has."""
        for header, table, kind, offset, shape in self._entries:
            ids = self._map_array(offset, shape[:1], np.int64)
            values = self._map_array(offset + ids.nbytes, shape, np.float32)
            send_write(session, RowBatch(table, kind, ids, values), header, is_retry=True)

    def clear(self) -> None:
        file, self._file, self._entries, self._size_bytes = self._file, None, [], 0
        if file:
            with contextlib.suppress(OSError):  # It flushes, which fails again on a full disk.
                file.close()

    def _map_array(
        self, offset: int, shape: tuple[int, ...], dtype: type[np.generic]
    ) -> np.ndarray:
        assert self._file is not None
        if 0 in shape:  # An empty range cannot be mapped.
            return np.empty(shape, dtype)
        return np.asarray(np.memmap(self._file, dtype, "r", offset, shape))
