import numpy as np
import pytest

from psstrategy import kernels, optim
from psstrategy.tables import DenseState
from tests.tables.drivers import ADAGRAD, make_dense_store, sample_normal

MIXED_SLICES = [(5, optim.SGD(0.1)), (0, optim.Adam()), (33, optim.Adam(0.2)), (1, ADAGRAD)]


def pack_hyperparameters(slices):
    return b"".join(optimizer.pack_hyperparameters(0) for _, optimizer in slices)


def read_values(selection, thread_pool=None):
    selection.read(out := np.empty(selection.size, np.float32), thread_pool)
    return out


def test_one_call_for_mixed_optimizers_equals_one_call_per_table():
    (_, batched), (store, per_table) = (
        make_dense_store(*MIXED_SLICES),
        make_dense_store(*MIXED_SLICES),
    )
    for gradient in sample_normal(np.random.default_rng(0), 3, 39):
        batched.apply_gradient(gradient, pack_hyperparameters(MIXED_SLICES))
        for table_id, table_gradient in enumerate(
            np.split(gradient, np.cumsum(per_table.sizes)[:-1])
        ):
            store.select((table_id,)).apply_gradient(
                table_gradient, MIXED_SLICES[table_id][1].pack_hyperparameters(0)
            )
    assert read_values(batched).all()
    np.testing.assert_array_equal(read_values(batched), read_values(per_table))


def test_results_do_not_depend_on_thread_count(thread_pool):
    slices = [(400_001, optim.Adam()), (7, optim.SGD()), (500_003, ADAGRAD)]
    (_, serial), (_, parallel) = make_dense_store(*slices), make_dense_store(*slices)
    gradient = sample_normal(np.random.default_rng(0), serial.size)
    serial.apply_gradient(gradient, pack_hyperparameters(slices))
    parallel.apply_gradient(gradient, pack_hyperparameters(slices), gradient, thread_pool)
    np.testing.assert_array_equal(gradient, read_values(serial))
    np.testing.assert_array_equal(read_values(parallel, thread_pool), read_values(serial))


def test_add_delta_leaves_optimizer_state_unchanged():
    store, selection = make_dense_store((20, ADAGRAD))
    delta = np.frombuffer(np.arange(20, dtype=np.float32).tobytes(), np.float32)
    selection.add_delta(delta)
    selection.add_delta(delta, out := np.empty(20, np.float32))
    np.testing.assert_array_equal(out, 2 * delta)
    assert (store.export_state(0).update_count, store.export_state(0).state.any()) == (0, False)


def test_training_is_bit_identical_after_export_and_load():
    (original_store, original), (restored_store, restored) = (
        make_dense_store(*MIXED_SLICES),
        make_dense_store(*MIXED_SLICES),
    )
    gradients = sample_normal(np.random.default_rng(0), 2, 39)
    original.apply_gradient(gradients[0], pack_hyperparameters(MIXED_SLICES))
    exported_states = [original_store.export_state(table_id) for table_id in range(4)]
    original.apply_gradient(gradients[1], pack_hyperparameters(MIXED_SLICES))
    for table_id, state in enumerate(exported_states):
        restored_store.load_state(table_id, state)
    restored.apply_gradient(gradients[1], pack_hyperparameters(MIXED_SLICES))
    np.testing.assert_array_equal(read_values(restored), read_values(original))
    assert original_store.get_size_bytes(2) == 3 * 33 * 4


def test_selection_keeps_its_order_and_stays_valid_after_cache_eviction():
    store, _ = make_dense_store((2, ADAGRAD), (1, ADAGRAD))
    reversed_selection = store.select((1, 0))
    for table_id in range(2, 400):
        store.add_table(table_id, 100, ADAGRAD.get_state_layout())
        store.select((table_id,))
    reversed_selection.write(np.float32([1, 2, 3]))
    assert read_values(store.select((0, 1))).tolist() == [2, 3, 1]
    assert read_values(store.select(())).size == 0


def test_invalid_calls_leave_the_store_unchanged():
    store, selection = make_dense_store((4, ADAGRAD))
    ones, hyperparameters = np.ones(4, np.float32), ADAGRAD.pack_hyperparameters(0)
    for error_type, invalid_call in [
        (ValueError, lambda: selection.apply_gradient(ones[:1], hyperparameters)),
        (ValueError, lambda: selection.apply_gradient(ones, hyperparameters * 2)),
        (ValueError, lambda: selection.apply_gradient(ones, hyperparameters, ones[:3])),
        (
            ValueError,
            lambda: selection.apply_gradient(ones, hyperparameters, np.ones(8, np.float32)[::2]),
        ),
        (TypeError, lambda: selection.apply_gradient(np.ones(4), hyperparameters)),
        (ValueError, lambda: selection.write(ones[:3])),
        (ValueError, lambda: store.load_state(0, DenseState(ones, ones[None, :1], 1))),
        (ValueError, lambda: store.add_table(0, 4, ADAGRAD.get_state_layout())),
        (ValueError, lambda: store.select((0, 0))),
        (KeyError, lambda: store.select((7,))),
    ]:
        with pytest.raises(error_type):
            invalid_call()
    assert (store.export_state(0).update_count, read_values(selection).any()) == (0, False)


def test_slice_over_2_gb_is_addressed_correctly():
    size = 2**29 + 40  # Only the end is written, so little memory is resident.
    store, selection = make_dense_store((size, optim.SGD()), (3, optim.SGD()))
    buffer = np.zeros(size + 3, np.float32)
    buffer[-8:] = np.arange(8)
    kernels.copy_slices(selection._addresses, selection._offsets, buffer, 1, size - 5, size + 3)
    assert store._slices[0].arrays[0, -5:].tolist() == [0, 1, 2, 3, 4]
    assert store.export_state(1).values.tolist() == [5, 6, 7]
