"""Real tables on several shards in one process, saved and restored as the servers do it."""

import numpy as np

from psstrategy.optim import Adam
from psstrategy.tables import (
    DensePartitioner,
    DenseSpec,
    DenseStore,
    SparseShard,
    SparseSpec,
    compute_shard_indices,
)

ADAM = Adam(lr=0.1)
DEFAULT_SPECS = (
    DenseSpec("w", (20, 30), ADAM.get_state_layout()),
    DenseSpec("scalar", (), ADAM.get_state_layout()),
    DenseSpec("empty", (0, 3), ADAM.get_state_layout()),
    SparseSpec("items", 4, ADAM.get_state_layout(), seed=3),
)


class ShardedModel:
    """`dense_stores`, `dense_ranges` and `sparse_tables` have one element per shard."""

    def __init__(self, shard_count=2, specs=DEFAULT_SPECS):
        self.shard_count, self.specs, self.step, self.last_manifest = shard_count, [], 0, None
        self.dense_stores = [DenseStore() for _ in range(shard_count)]
        self.dense_ranges = [{} for _ in range(shard_count)]
        self.sparse_tables = [{} for _ in range(shard_count)]
        self._partitioner = DensePartitioner(shard_count, min_block_size=16)
        for spec in specs:
            self.add_table(spec)

    def add_table(self, spec):
        self.specs.append(spec)
        if isinstance(spec, SparseSpec):
            for shard_index, tables in enumerate(self.sparse_tables):
                tables[spec.name] = SparseShard(spec, shard_index, self.shard_count)
            return
        table_id = self._get_table_id(spec.name)
        for shard_index, start, stop in self._partitioner.partition_table(spec):
            self.dense_ranges[shard_index][spec.name] = start, stop
            self.dense_stores[shard_index].add_table(table_id, stop - start, spec.optimizer)

    def _get_table_id(self, table_name):
        return [spec.name for spec in self.specs].index(table_name)

    def train_step(self, ids):
        ids, hyperparameters = np.array(ids, np.int64), ADAM.pack_hyperparameters(self.step)
        for shard_index, store in enumerate(self.dense_stores):
            for table_name, (start, stop) in self.dense_ranges[shard_index].items():
                gradient = np.sin(np.arange(start, stop) + self.step + 1).astype("float32")
                selection = store.select((self._get_table_id(table_name),))
                selection.apply_gradient(gradient, hyperparameters)
            shard_ids = ids[compute_shard_indices(ids, self.shard_count) == shard_index]
            for table in self.sparse_tables[shard_index].values():
                gradients = np.cos(shard_ids[:, None] % 97 + np.arange(table.spec.dim) + self.step)
                table.apply_gradients(shard_ids, gradients.astype("float32"), hyperparameters)
        self.step += 1
        return self

    def write_parts(self, directory, checkpoint_name, changed_only=False):
        return [
            directory.write_part(
                checkpoint_name,
                shard_index,
                {
                    table_name: (start, store.export_state(self._get_table_id(table_name)))
                    for table_name, (start, _) in self.dense_ranges[shard_index].items()
                },
                {
                    table_name: table.create_snapshot(changed_only)
                    for table_name, table in self.sparse_tables[shard_index].items()
                },
            )
            for shard_index, store in enumerate(self.dense_stores)
        ]

    def save_checkpoint(self, directory, changed_only=False):
        name = directory.create_name(self.step)
        parts = self.write_parts(directory, name, changed_only)
        job = {"step": self.step, "samples": 8 * self.step, "mode": "sync", "workers": 1}
        self.last_manifest = directory.publish(
            name, parent=self.last_manifest, specs=self.specs, job=job, parts=parts
        )
        return self.last_manifest

    @classmethod
    def from_checkpoint(cls, directory, manifest=None, shard_count=2):
        manifest = manifest or next(directory.list_candidates())
        model = cls(shard_count, manifest.specs)
        model.step = manifest.job["step"]
        for shard_index, store in enumerate(model.dense_stores):
            states = directory.restore(
                manifest,
                model.dense_ranges[shard_index],
                model.sparse_tables[shard_index],
                shard_index=shard_index,
                shard_count=shard_count,
            )
            for table_name, state in states.items():
                store.load_state(model._get_table_id(table_name), state)
        return model

    def read_dense(self, table_name):
        """Return the flattened values in row 0, and the optimizer state in the other rows."""
        stores_per_range = {
            ranges[table_name]: store
            for ranges, store in zip(self.dense_ranges, self.dense_stores, strict=True)
            if table_name in ranges
        }
        table_id = self._get_table_id(table_name)
        states = [stores_per_range[key].export_state(table_id) for key in sorted(stores_per_range)]
        return np.hstack([np.vstack([state.values, state.state]) for state in states])

    def read_rows(self, table_name, ids):
        ids, dim = np.array(ids, np.int64), self.sparse_tables[0][table_name].spec.dim
        rows_per_shard = np.empty((self.shard_count, len(ids), dim), "float32")
        for tables, rows in zip(self.sparse_tables, rows_per_shard, strict=True):
            tables[table_name].lookup(ids, rows)
        return rows_per_shard[compute_shard_indices(ids, self.shard_count), np.arange(len(ids))]

    def list_ids(self, table_name):
        ids_per_shard = [tables[table_name].list_ids() for tables in self.sparse_tables]
        return sorted(np.concatenate(ids_per_shard).tolist())

    def dump_tables(self):
        """Return bytes to compare. Sparse optimizer state affects them only after another step."""
        return {
            spec.name: self.read_dense(spec.name).tobytes()
            if isinstance(spec, DenseSpec)
            else (ids := self.list_ids(spec.name), self.read_rows(spec.name, ids).tobytes())
            for spec in self.specs
        }


def flip_bit(path, offset=-1):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def get_first_file(root, manifest, shard_index=0):
    return root / manifest.name / manifest.parts[shard_index]["files"][0]["name"]
