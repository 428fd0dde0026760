"""`catch_up_decay` is compared with a dense table, whose optimizer steps all rows every time."""

import numpy as np
import pytest

from psstrategy.kernels.table_layout import SCAN_KEY_COUNT
from psstrategy.optim import SGD, Adagrad, Adam, AdamW, RowWiseAdagrad
from psstrategy.tables import DenseStore, SparseShard, SparseSpec

IDS, DIM = np.arange(40), 11


def create_table(optimizer, **options):
    return SparseShard(SparseSpec("rows", DIM, optimizer.get_state_layout(), 0.1, **options))


def iter_batches(step_count):
    """The last five ids are in no batch."""
    generator = np.random.default_rng(0)
    for step in range(step_count):
        ids = generator.choice(IDS[:-5], 3, replace=False)
        yield step, ids, generator.normal(0, 0.1, (3, DIM)).astype(np.float32)


def train_sparse(optimizer, step_count=200, after_step=lambda table: None):
    table = create_table(optimizer)
    for step, ids, gradients in iter_batches(step_count):
        table.apply_gradients(ids, gradients, optimizer.pack_hyperparameters(step))
        after_step(table)
    return table


def train_dense(optimizer, step_count=200):
    store = DenseStore()
    store.add_table(0, IDS.size * DIM, optimizer.get_state_layout())
    (selection := store.select((0,))).write(create_table(optimizer).read_rows(IDS))
    for step, ids, gradients in iter_batches(step_count):
        dense_gradient = np.zeros((IDS.size, DIM), np.float32)
        dense_gradient[ids] = gradients
        selection.apply_gradient(dense_gradient, optimizer.pack_hyperparameters(step))
    selection.read(values := np.empty((IDS.size, DIM), np.float32))
    return values


def decay_lr(step):
    return 0.1 / (1 + step / 50)


@pytest.mark.parametrize(
    "optimizer",
    [
        SGD(decay_lr, weight_decay=0.2, catch_up_decay=True),
        AdamW(decay_lr, betas=(0, 0), eps=1e-3, weight_decay=0.2, catch_up_decay=True),
    ],
)
def test_uniform_decay_equals_a_decay_of_all_rows_at_every_step(optimizer):
    values = train_sparse(optimizer).read_rows(IDS)
    np.testing.assert_allclose(values, train_dense(optimizer), atol=1e-6)


@pytest.mark.parametrize(
    ("optimizer_class", "options"),
    [
        (SGD, {"lr": 0.01, "momentum": 0.5}),
        (Adagrad, {"lr": 0.02}),
        (Adagrad, {"lr": 0.05, "initial_accumulator_value": 0.1, "lr_decay": 0.01}),
        (Adam, {"lr": 0.003, "betas": (0, 0.999)}),
        (Adam, {"lr": 0.003, "betas": (0, 0.999), "amsgrad": True}),
    ],
)
def test_approximate_decay_is_much_closer_to_dense_than_lazy_decay(optimizer_class, options):
    errors = []
    for catch_up_decay in (False, True):
        optimizer = optimizer_class(**options, weight_decay=0.3, catch_up_decay=catch_up_decay)
        values = train_sparse(optimizer).read_rows(IDS)
        errors.append(np.linalg.norm(values - train_dense(optimizer)))
    assert errors[1] < 0.2 * errors[0], errors


def test_row_wise_adagrad_decays_a_row_by_its_accumulator():
    optimizer = RowWiseAdagrad(0.1, weight_decay=0.1, catch_up_decay=True)
    table, hyperparameters = create_table(optimizer), optimizer.pack_hyperparameters(0)
    table.apply_gradients(IDS[:1], np.full((1, DIM), 2, np.float32), hyperparameters)
    values, accumulator = table.read_rows(IDS[:1]), table.read_optimizer_state(IDS[:1])
    for _ in range(20):
        table.apply_gradients(IDS[:0], np.empty((0, DIM), np.float32), hyperparameters)
    expected = values * (1 - 0.01 / np.sqrt(accumulator)) ** 20
    np.testing.assert_allclose(table.read_rows(IDS[:1]), expected, rtol=1e-3)


def test_reads_do_not_change_the_result_and_a_scan_agrees_with_them():
    optimizer = Adam(0.01, weight_decay=0.1, catch_up_decay=True)
    table = train_sparse(optimizer, after_step=lambda table: table.read_rows(IDS))
    ids, values = table.scan_rows(0, SCAN_KEY_COUNT)
    np.testing.assert_array_equal(values, train_sparse(optimizer).read_rows(ids))


@pytest.mark.parametrize("write_rows", [SparseShard.assign_rows, SparseShard.write_rows])
def test_written_rows_decay_only_from_the_write(write_rows):
    optimizer = SGD(0.1, weight_decay=1, catch_up_decay=True)
    table, ids = train_sparse(optimizer, 20), IDS[[0, -1]]
    write_rows(table, ids, np.ones((2, DIM), np.float32))
    assert (table.read_rows(ids) == 1).all()
    no_gradients = np.empty((0, DIM), np.float32)
    table.apply_gradients(ids[:0], no_gradients, optimizer.pack_hyperparameters(0))
    np.testing.assert_allclose(table.read_rows(ids), 0.9, rtol=1e-6)
