import tracemalloc

import fsspec
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from psstrategy.checkpoint import CheckpointDirectory, CorruptCheckpointError
from psstrategy.errors import CheckpointError
from psstrategy.tables import DenseSpec, SparseSpec
from tests.checkpoint.sharded_model import ADAM, ShardedModel, get_first_file


@pytest.mark.parametrize(
    ("saved_shard_count", "restored_shard_count"), [(1, 1), (2, 2), (1, 3), (3, 1), (3, 2)]
)
def test_restored_adam_training_matches_uninterrupted_training(
    directory, saved_shard_count, restored_shard_count
):
    model = ShardedModel(saved_shard_count)
    for step in range(10):
        model.train_step(range(40 * step - 100, 40 * step + 50)).save_checkpoint(
            directory, changed_only=True
        )
    restored = ShardedModel.from_checkpoint(directory, shard_count=restored_shard_count)
    for step in range(10):
        for replica in (model, restored):
            replica.train_step(range(50 * step - 100, 50 * step + 50))
    assert restored.dump_tables() == model.dump_tables()


def test_increment_contains_only_changed_rows(directory, model):
    base = model.save_checkpoint(directory)
    increment = model.train_step([5, 2**63 - 1, -(2**63)]).save_checkpoint(
        directory, changed_only=True
    )
    assert increment.parent == base
    assert sum(part["sparse"]["items"]["written"] for part in increment.parts) == 3
    assert ShardedModel.from_checkpoint(directory).dump_tables() == model.dump_tables()


@pytest.mark.parametrize("shard_count", [2, 3])
def test_row_evicted_between_checkpoints_is_not_restored(directory, shard_count):
    model = ShardedModel(specs=[SparseSpec("t", 2, ADAM.get_state_layout(), max_age=2)])
    model.train_step([1, 2, 3]).save_checkpoint(directory)
    model.train_step([2]).train_step([2]).save_checkpoint(directory, changed_only=True)
    model.train_step([3]).save_checkpoint(directory, changed_only=True)
    restored = ShardedModel.from_checkpoint(directory, shard_count=shard_count)
    assert restored.list_ids("t") == [2, 3]
    assert restored.train_step([3]).list_ids("t") == [3]


@pytest.mark.parametrize("shard_count", [2, 3])
def test_admission_counts_are_restored(directory, shard_count):
    model = ShardedModel(specs=[SparseSpec("t", 2, ADAM.get_state_layout(), admit_after=3)])
    model.train_step([1, 2]).save_checkpoint(directory)
    model.train_step([1]).save_checkpoint(directory, changed_only=True)
    assert ShardedModel.from_checkpoint(directory, shard_count=shard_count).train_step(
        [1, 2]
    ).list_ids("t") == [1]


def test_checkpoint_can_mix_full_and_incremental_parts(directory, model):
    model.save_checkpoint(directory)
    table = model.sparse_tables[0]["items"]
    table.remove(table.list_ids()[:50])
    table.create_snapshot().close()  # An unconsumed snapshot makes the next one full.
    manifest = model.train_step([1, 2, 3]).save_checkpoint(directory, changed_only=True)
    assert [part["sparse"]["items"]["full"] for part in manifest.parts] == [True, False]
    assert (
        ShardedModel.from_checkpoint(directory, shard_count=3).dump_tables() == model.dump_tables()
    )


def test_table_declared_after_base_checkpoint_is_restored(directory, model):
    model.save_checkpoint(directory)
    model.add_table(SparseSpec("late", 1, ADAM.get_state_layout()))
    model.train_step([1]).save_checkpoint(directory, changed_only=True)
    model.train_step([2]).save_checkpoint(directory, changed_only=True)
    assert ShardedModel.from_checkpoint(directory).dump_tables() == model.dump_tables()


def test_shard_reads_only_its_own_files_if_shard_count_is_unchanged(directory, model, tmp_path):
    manifest = model.save_checkpoint(directory)
    get_first_file(tmp_path, manifest, shard_index=1).unlink()
    empty_model = ShardedModel()
    directory.restore(
        manifest,
        empty_model.dense_ranges[0],
        empty_model.sparse_tables[0],
        shard_index=0,
        shard_count=2,
    )
    assert len(empty_model.sparse_tables[0]["items"]) == len(model.sparse_tables[0]["items"])
    with pytest.raises(CorruptCheckpointError, match=r"shard-1-00000\.safetensors is missing"):
        ShardedModel.from_checkpoint(directory, manifest, shard_count=1)


@pytest.mark.parametrize(
    ("dense_ranges", "message"),
    [({"v": (0, 1)}, "no dense table 'v'"), ({"w": (0, 601)}, "0 to 601")],
)
def test_restoring_missing_dense_values_raises(directory, model, dense_ranges, message):
    with pytest.raises(CheckpointError, match=message):
        directory.restore(model.save_checkpoint(directory), dense_ranges, {})


def test_small_tables_share_one_file_regardless_of_names(directory, tmp_path):
    names = ["../up", "/root", "a.b", "__metadata__", "Ü", "ü", *map(str, range(194))]
    model = ShardedModel(
        1, [DenseSpec(name, (2,), ADAM.get_state_layout()) for name in names]
    ).train_step([])
    manifest = model.save_checkpoint(directory)
    file_names = sorted(path.name for path in tmp_path.rglob("*"))
    assert file_names == [manifest.name, "manifest.json", "shard-0-00000.safetensors"]
    assert ShardedModel.from_checkpoint(directory).dump_tables() == model.dump_tables()


def test_peak_memory_of_saving_is_small_fraction_of_table_size(directory):
    model = ShardedModel(1, [SparseSpec("t", 128, ADAM.get_state_layout())]).train_step(range(2000))
    table = model.sparse_tables[0]["t"]
    tracemalloc.start()
    directory.write_part(directory.create_name(1), 0, {}, {"t": table.create_snapshot()})
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < table.nbytes / 4


@given(
    history=st.lists(
        st.tuples(st.sets(st.integers(-9, 9)), st.sampled_from(["none", "incremental", "full"])),
        max_size=12,
    ),
    saved_shard_count=st.integers(1, 3),
    restored_shard_count=st.integers(1, 3),
)
def test_any_history_round_trips_through_remote_storage(
    history, saved_shard_count, restored_shard_count
):
    directory = CheckpointDirectory("memory://histories")
    model = ShardedModel(
        saved_shard_count, [SparseSpec("t", 2, ADAM.get_state_layout(), admit_after=2, max_age=3)]
    )
    for ids, checkpoint_kind in history:
        model.train_step(sorted(ids))
        if checkpoint_kind != "none":
            model.save_checkpoint(directory, changed_only=checkpoint_kind == "incremental")
    model.save_checkpoint(directory, changed_only=True)
    restored = ShardedModel.from_checkpoint(directory, shard_count=restored_shard_count)
    fsspec.filesystem("memory").rm("/histories", recursive=True)
    ids = np.arange(-9, 3)
    assert restored.train_step(ids).dump_tables() == model.train_step(ids).dump_tables()
