"""Decides which of a job's tables are loaded from the source of `--init-from`.

Tables are matched when they are declared, so the job may save a checkpoint before it has loaded
them all. The checkpoint therefore names the source and its pending tables. A job that resumes or
rolls back opens the source only if it declares one of those.
"""

import asyncio
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from psstrategy.checkpoint import redact_url
from psstrategy.checkpoint.warm_start.matching import (
    TableMatch,
    TableSpec,
    is_excluded,
    match_table,
)
from psstrategy.errors import CheckpointError, MismatchError
from psstrategy.server.options import ServerOptions
from psstrategy.tables import SparseSpec
from psstrategy.transport.generated import psstrategy_pb2 as pb

if TYPE_CHECKING:
    from psstrategy.checkpoint.warm_start.source import WarmStartSource


class WarmStartPlanner:
    """`job_record` is that of the restored checkpoint, or empty."""

    def __init__(self, job_record: dict[str, Any]) -> None:
        self._is_resumed, self._has_trained = bool(job_record), bool(job_record.get("step"))
        record = job_record.get("init_from", {})
        self._version: str = record.get("checkpoint", "")
        self._source_table_names: list[str] = record.get("pending_tables", [])
        self._worker_options: pb.WarmStartOptions | None = None
        self._url = ""
        self._exclude_patterns: list[str] = []
        self._source: WarmStartSource | None = None
        self._open_lock = asyncio.Lock()

    def to_record(self, saved_table_names: Iterable[str]) -> dict[str, Any]:
        if not self._version:
            return {}
        pending_names = sorted(set(self._source_table_names).difference(saved_table_names))
        return {"init_from": {"checkpoint": self._version, "pending_tables": pending_names}}

    async def configure(self, options: ServerOptions, request: pb.JoinRequest) -> None:
        """Call for each joining worker. The server's source overrides that of the workers."""
        worker_options = request.warm_start
        if worker_options.url and not (options.init_from or options.supervised):
            raise MismatchError(
                f"worker {request.rank} passes init_from, but a server without a launcher reads "
                "only the source that it was started with: pass --init-from to every server"
            )
        if self._worker_options not in (None, worker_options):
            raise MismatchError(
                f"init_from or init_exclude of worker {request.rank} differs from the job's: pass "
                "the same values on every worker"
            )
        url = options.init_from or worker_options.url
        if url and not self._is_resumed:
            await self._open_source(url)
        self._worker_options, self._url = worker_options, url
        self._exclude_patterns = [*options.init_exclude, *worker_options.exclude_patterns]

    def describe_source(self) -> str:
        if not self._url:
            return ""
        if self._is_resumed:
            return (
                "the job resumes from its own checkpoint, which takes precedence over "
                f"--init-from {redact_url(self._url)}"
            )
        source = self._source
        assert source is not None
        lines = [f"warm start from {source.description}"]
        lines += [f"{skipped.name} is corrupt: {skipped.reason}" for skipped in source.skipped]
        lines += [
            f"--init-exclude {pattern!r} matches no table of the source"
            for pattern in self._exclude_patterns
            if not any(is_excluded(name, [pattern]) for name in source.specs)
        ]
        return "\n".join(lines)

    def list_expected_tables(self) -> list[str]:
        """The source's tables that are lost unless the script declares them."""
        names = () if self._has_trained else self._source_table_names
        return [name for name in names if not is_excluded(name, self._exclude_patterns)]

    async def match_table(self, spec: TableSpec) -> TableMatch:
        """For a table that is not in the job's own checkpoint. Raises if its shape has changed."""
        patterns = self._exclude_patterns
        if not self._version:
            return TableMatch(None)
        if spec.name not in self._source_table_names or is_excluded(spec.name, patterns):
            return match_table(spec, {}, patterns, has_optimizer_state=False)
        if not self._url and self._has_trained:
            return TableMatch(None, ("starts from initial values (resumed without --init-from)",))
        if not self._url:
            raise MismatchError(self._describe_missing_source(spec.name))
        try:
            source = await self._open_source(self._url)
        except CheckpointError as error:
            raise CheckpointError(f"{self._describe_missing_source(spec.name)}: {error}") from None
        match = match_table(spec, source.specs, patterns, source.has_optimizer_state)
        max_rows = spec.max_rows if isinstance(spec, SparseSpec) else None
        if max_rows and (row_count := source.count_rows(spec.name)) > max_rows:
            note = f"keeps {max_rows:,} of the source's {row_count:,} rows (max_rows)"
            return TableMatch(match.source_spec, (*match.notes, note))
        return match

    def get_reference(self) -> pb.WarmStartReference:
        return pb.WarmStartReference(url=self._url, version=self._version)

    async def _open_source(self, url: str) -> "WarmStartSource":
        from psstrategy.checkpoint.warm_start.source import open_source

        async with self._open_lock:
            if self._source is None:
                self._source = source = await asyncio.to_thread(open_source, url, self._version)
                if not self._version:
                    self._version, self._source_table_names = source.version, list(source.specs)
            return self._source

    def _describe_missing_source(self, table_name: str) -> str:
        return (
            f"the job began a warm start from {self._version} and has not loaded table "
            f"{table_name!r} yet; pass --init-from with that source, or use a new checkpoint "
            "directory"
        )
