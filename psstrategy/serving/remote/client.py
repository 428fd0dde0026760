"""`connect_reader`: a reader whose rows are on `psstrategy serve --follow` servers."""

import functools
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType

import numpy as np
from numpy.typing import ArrayLike

from psstrategy.errors import JobError, ServerLostError
from psstrategy.ids import as_ids
from psstrategy.retry import RetryPolicy, call_with_retries
from psstrategy.serving.interface import ModelVersion, Reader, VersionExpiredError
from psstrategy.serving.remote.protocol import MAX_REQUEST_ID_COUNT, read_serving_config
from psstrategy.serving.remote.server_set import NotReadyError, ReadQuery, ReadResult, ServerSet
from psstrategy.tables import SparseSpec
from psstrategy.transport.addresses import parse_addresses
from psstrategy.transport.errors import UnreachableError
from psstrategy.transport.generated.serving_pb2 import VersionDescription

Addresses = str | Sequence[str]
ReadFunction = Callable[[ReadQuery], ReadResult]

_RETRY_DELAY_SECONDS = 0.05


def connect_reader(
    addresses: Addresses,
    fallback_addresses: Addresses | None = None,
    *,
    token: str | None = None,
    timeout_seconds: float = 10.0,
) -> "RemoteReader":
    """Connect to the servers in `addresses`, which are as in their `--servers`.

    If one of them fails, the reader switches to the servers in `fallback_addresses`, and back if
    those fail. `timeout_seconds` limits the wait for one response, and the retries of one call.
    `token` defaults to the one that the servers read.
    """
    if not 0 < timeout_seconds < math.inf:
        raise ValueError(f"timeout_seconds must be positive, not {timeout_seconds}")
    config = read_serving_config(token)
    server_sets = [
        ServerSet(_parse_address_list(address_list), config, timeout_seconds)
        for address_list in ([addresses, fallback_addresses] if fallback_addresses else [addresses])
    ]
    reader = RemoteReader(server_sets, timeout_seconds)
    try:
        reader.refresh()
    except BaseException:
        reader.close()
        raise
    return reader


def _parse_address_list(addresses: Addresses) -> list[str]:
    return parse_addresses(addresses if isinstance(addresses, str) else ",".join(addresses))


class RemoteReader(Reader):
    """Every call shows the latest checkpoint that all servers of a set have. Thread-safe."""

    def __init__(self, server_sets: list[ServerSet], timeout_seconds: float) -> None:
        self._server_sets = server_sets
        self._retry_policy = RetryPolicy(
            lambda error: isinstance(error, ServerLostError),
            _RETRY_DELAY_SECONDS,
            timeout_seconds=timeout_seconds,
            skip_first_delay=True,
        )
        self._version: RemoteVersion | None = None
        self._refreshed_version_id = 0
        self._process_id = os.getpid()

    def get_version(self) -> "RemoteVersion":
        version = self._version
        if version is None or self._read(ReadQuery(0)).version_id != version.version_id:
            result = self._read(ReadQuery(0, includes_description=True))
            self._version = version = RemoteVersion.from_result(result, self._read)
        return version

    def refresh(self) -> bool:
        """The servers refresh by themselves. Returns whether they have since the last call."""
        previous_id = self._refreshed_version_id
        self._refreshed_version_id = self.get_version().version_id
        return self._refreshed_version_id != previous_id

    def lookup_many(self, ids_per_table: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        return _look_up_rows(self._read, 0, ids_per_table)

    def close(self) -> None:
        server_sets, self._server_sets = self._server_sets, []
        for server_set in server_sets:
            server_set.close()

    def _read(self, query: ReadQuery) -> ReadResult:
        if os.getpid() != self._process_id:  # Two processes would share each socket.
            raise JobError(
                "a reader cannot be used after a fork: call connect_reader in each process"
            )
        return call_with_retries(lambda: self._read_from_any_set(query), self._retry_policy)

    def _read_from_any_set(self, query: ReadQuery) -> ReadResult:
        if not (server_sets := self._server_sets):
            raise JobError("the reader is closed")
        errors: list[JobError] = []
        for index, server_set in enumerate(server_sets):
            try:
                result = server_set.read(query)
            except (UnreachableError, NotReadyError, VersionExpiredError) as error:
                errors.append(error)
                continue
            if index and not isinstance(errors[0], VersionExpiredError):
                self._server_sets = server_sets[index:] + server_sets[:index]
            return result
        # A fallback set that lacks the version may only be one refresh behind.
        if all(isinstance(failure, VersionExpiredError) for failure in errors):
            raise errors[0]
        raise ServerLostError("; ".join(map(str, errors)))


@dataclass(frozen=True, eq=False)
class RemoteVersion(ModelVersion):
    """Its calls raise `VersionExpiredError` once the servers have dropped it."""

    _dense_tables: Sequence[VersionDescription.DenseTable] = field(repr=False)
    _read: ReadFunction = field(repr=False)

    @classmethod
    def from_result(cls, result: ReadResult, read: ReadFunction) -> "RemoteVersion":
        description = result.description
        specs = [SparseSpec.from_record(json.loads(text)) for text in description.sparse_tables]
        return cls(
            result.version_id,
            description.checkpoint_name,
            description.step,
            description.publish_time,
            MappingProxyType({spec.name: spec for spec in specs}),
            description.dense_tables,
            read,
        )

    @functools.cached_property
    def dense(self) -> Mapping[str, np.ndarray]:
        arrays = self._read(ReadQuery(self.version_id, dense_tables=self._dense_tables)).arrays
        for values in arrays.values():
            values.flags.writeable = False
        return MappingProxyType(
            {table.name: arrays[table.name].reshape(table.shape) for table in self._dense_tables}
        )

    def lookup_many(self, ids_per_table: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        return _look_up_rows(self._read, self.version_id, ids_per_table)

    def list_ids(self, name: str) -> np.ndarray:
        raise JobError(
            f"table {name!r} is on servers that only look up ids: to copy its rows, use a "
            "ModelReader or an export"
        )


def _look_up_rows(
    read: ReadFunction, version_id: int, raw_ids_per_table: Mapping[str, ArrayLike]
) -> dict[str, np.ndarray]:
    ids_per_table = {name: as_ids(ids, name) for name, ids in raw_ids_per_table.items()}
    chunks_per_table: dict[str, list[np.ndarray]] = {name: [] for name in ids_per_table}
    for request_ids in _split_requests(ids_per_table):
        version_id, rows_per_table, _ = read(ReadQuery(version_id, request_ids))
        for name, rows in rows_per_table.items():
            chunks_per_table[name].append(rows)
    return {
        name: (chunks[0] if len(chunks) == 1 else np.concatenate(chunks)).reshape(
            *ids_per_table[name].shape, chunks[0].shape[1]
        )
        for name, chunks in chunks_per_table.items()
    }


def _split_requests(ids_per_table: Mapping[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    if sum(ids.size for ids in ids_per_table.values()) <= MAX_REQUEST_ID_COUNT:
        yield {name: ids.ravel() for name, ids in ids_per_table.items()}
        return
    for name, ids in ids_per_table.items():
        flat_ids = ids.ravel()
        for start in range(0, max(len(flat_ids), 1), MAX_REQUEST_ID_COUNT):
            yield {name: flat_ids[start : start + MAX_REQUEST_ID_COUNT]}
