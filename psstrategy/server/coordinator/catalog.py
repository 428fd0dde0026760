"""The job's tables: their ids, specs and partitions."""

from dataclasses import dataclass, field
from typing import Any

from psstrategy.checkpoint import validate_export_name
from psstrategy.checkpoint.warm_start.matching import TableMatch
from psstrategy.errors import MismatchError
from psstrategy.server.coordinator.warm_start import WarmStartPlanner
from psstrategy.strategy import Settings
from psstrategy.tables import DensePartitioner, DenseSlice, DenseSpec, SparseSpec
from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.messages.tables import encode_dense_slice, encode_table_spec


@dataclass
class CatalogEntry:
    table_id: int
    spec: DenseSpec | SparseSpec
    slices: list[DenseSlice]
    is_restored: bool = False
    is_on_shards: bool = False
    is_initialized: bool = False
    """It has its initial values, so it may be used and saved."""
    initializer: tuple[int, int] | None = None
    """The rank and incarnation of the worker that writes the initial values."""
    initializer_activity_time: float = 0.0
    has_initial_rows: bool | None = None
    """As in the first declaration."""
    warm_start_match: TableMatch = field(default_factory=TableMatch)
    declaration_step: int | None = None
    """The job's global step at the first declaration, unless the table is restored."""

    def build_assignments(self, shard_count: int) -> list[pb.TableAssignment]:
        """Return each shard's part of the table, in shard order."""
        spec = encode_table_spec(self.spec)
        assignments = [
            pb.TableAssignment(table_id=self.table_id, spec=spec) for _ in range(shard_count)
        ]
        for dense_slice in map(encode_dense_slice, self.slices):
            assignments[dense_slice.shard_index].dense_slice.CopyFrom(dense_slice)
        return assignments


class Catalog:
    """`job_record` is that of the restored checkpoint, or empty."""

    def __init__(self, settings: Settings, shard_count: int, job_record: dict[str, Any]) -> None:
        self.restored_initial_table_names: list[str] = job_record.get("opening_tables", [])
        self.initial_table_names = set(self.restored_initial_table_names)
        """The tables that rank 0 declared before training, which a resumed script must declare."""
        self.warm_start = WarmStartPlanner(job_record)
        self._entry_per_name: dict[str, CatalogEntry] = {}
        self._spec_per_name: dict[str, DenseSpec | SparseSpec] = {}
        self._partitioner = DensePartitioner(
            shard_count,
            slice_up=settings.slice_var_up,
            split_method=settings.split_method,
            min_block_size=settings.min_block_size,
        )

    def to_record(self) -> dict[str, Any]:
        saved_names = [entry.spec.name for entry in self.list_initialized_tables()]
        warm_start_record = self.warm_start.to_record(saved_names)
        return {"opening_tables": sorted(self.initial_table_names), **warm_start_record}

    def add_restored_table(self, spec: DenseSpec | SparseSpec) -> CatalogEntry:
        entry = self._add_entry(spec)
        entry.is_restored = entry.is_on_shards = entry.is_initialized = True
        return entry

    async def declare_table(self, spec: DenseSpec | SparseSpec, global_step: int) -> CatalogEntry:
        """Return the table's entry, which may be new. Raises if it has a different spec."""
        if spec.name not in self._entry_per_name:
            match = await self.warm_start.match_table(spec)
            if spec.name not in self._entry_per_name:  # Another worker may have added it meanwhile.
                validate_export_name(spec, self._spec_per_name)
                entry = self._add_entry(spec)
                entry.warm_start_match, entry.declaration_step = match, global_step
        entry = self._entry_per_name[spec.name]
        if differences := spec.list_differences(entry.spec):
            source = "the checkpoint's" if entry.is_restored else "another worker's"
            message = f"table {spec.name!r} differs from {source}: its {'; '.join(differences)}"
            if entry.is_restored:
                message += "; start a new job with --init-from and a new checkpoint directory"
            raise MismatchError(message)
        return entry

    def list_initialized_tables(self) -> list[CatalogEntry]:
        return [entry for entry in self._entry_per_name.values() if entry.is_initialized]

    def _add_entry(self, spec: DenseSpec | SparseSpec) -> CatalogEntry:
        slices = self._partitioner.partition_table(spec) if isinstance(spec, DenseSpec) else []
        entry = CatalogEntry(len(self._entry_per_name), spec, slices)
        self._entry_per_name[spec.name], self._spec_per_name[spec.name] = entry, spec
        return entry
