"""Functions that create tables and call them as a server does."""

import numpy as np

from psstrategy import optim
from psstrategy.tables import DenseStore, SparseShard, SparseSpec

ADAGRAD = optim.Adagrad(0.5)


def make_sparse_shard(dim=3, optimizer=ADAGRAD, shard_index=0, shard_count=1, name="t", **options):
    spec = SparseSpec(name, dim, optimizer.get_state_layout(), **options)
    return SparseShard(spec, shard_index, shard_count)


def make_dense_store(*slices):
    """A store with one table for each (size, optimizer), and the selection of all its tables."""
    store = DenseStore()
    for table_id, (size, optimizer) in enumerate(slices):
        store.add_table(table_id, size, optimizer.get_state_layout())
    return store, store.select(tuple(range(len(slices))))


def pull_rows(table, ids, thread_pool=None):
    out = np.empty((len(ids), table.spec.dim), np.float32)
    table.lookup(np.asarray(ids, np.int64), out, thread_pool)
    return out


def push_ones(table, ids, counts=None):
    gradients = np.ones((len(ids), table.spec.dim), np.float32)
    counts = None if counts is None else np.asarray(counts, np.int32)
    hyperparameters = ADAGRAD.pack_hyperparameters(0)
    table.apply_gradients(np.asarray(ids, np.int64), gradients, hyperparameters, counts)


def get_sorted_ids(table):
    return sorted(table.list_ids().tolist())


def sample_normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)
