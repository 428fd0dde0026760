import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pytest

from psstrategy import optim
from psstrategy.checkpoint import CheckpointDirectory, export_checkpoint
from psstrategy.checkpoint.warm_start.matching import match_table
from psstrategy.checkpoint.warm_start.source import open_source
from psstrategy.errors import CheckpointError, MismatchError
from psstrategy.tables import DenseSpec, SparseSpec
from tests.checkpoint.sharded_model import ADAM, DEFAULT_SPECS, ShardedModel

WEIGHTS, ITEMS = DEFAULT_SPECS[0], DEFAULT_SPECS[-1]
ADAGRAD_LAYOUT = optim.Adagrad(initial_accumulator_value=2).get_state_layout()


def load_model(url, specs=DEFAULT_SPECS, shard_count=2):
    model, version = ShardedModel(shard_count, specs), open_source(url).version
    table_ids = {spec.name: table_id for table_id, spec in enumerate(specs)}
    for shard_index, store in enumerate(model.dense_stores):
        source = open_source(url, version)
        for table in model.sparse_tables[shard_index].values():
            source.load_rows(table)
        ranges = {specs[table_ids[name]]: r for name, r in model.dense_ranges[shard_index].items()}
        for name, state in source.read_dense_states(ranges).items():
            store.load_state(table_ids[name], state)
    return model


@pytest.mark.parametrize("shard_count", [1, 2, 3])
def test_checkpoint_source_continues_like_original(directory, model, tmp_path, shard_count):
    model.save_checkpoint(directory)
    name = model.train_step(range(550, 650)).save_checkpoint(directory, changed_only=True).name
    shutil.copytree(tmp_path / name, tmp_path / "best")
    step, expected = model.step, model.train_step(range(700)).dump_tables()
    for url in (tmp_path, tmp_path / name, tmp_path / "best"):
        loaded = load_model(url, shard_count=shard_count)
        loaded.step = step
        assert loaded.train_step(range(700)).dump_tables() == expected


@pytest.mark.parametrize("is_export", [False, True])
def test_export_or_other_optimizer_gives_values_with_new_state(memory_url, model, is_export):
    model.save_checkpoint(CheckpointDirectory(memory_url))
    url = export_checkpoint(memory_url).path if is_export else memory_url
    specs = [dataclasses.replace(spec, optimizer=ADAGRAD_LAYOUT) for spec in DEFAULT_SPECS]
    loaded = load_model(url, specs, shard_count=3)
    assert loaded.dump_tables()["items"] == model.dump_tables()["items"]
    assert np.array_equal(loaded.read_dense("w"), [model.read_dense("w")[0], np.full(600, 2)])
    snapshot = loaded.sparse_tables[0]["items"].create_snapshot()
    assert snapshot.update_count == 0
    assert (snapshot.pop_chunk(1 << 20).rows[:, 4:] == 2).all()


def test_added_max_age_counts_from_warm_start(directory, model, tmp_path):
    for _ in range(5):
        model.train_step([0])
    model.save_checkpoint(directory)
    loaded = load_model(tmp_path, [dataclasses.replace(ITEMS, max_age=2, admit_after=3)])
    assert len(loaded.train_step([1]).list_ids("items")) == 600
    assert loaded.train_step([2]).list_ids("items") == [1, 2]


@pytest.mark.parametrize("layout", [ADAM.get_state_layout(), ADAGRAD_LAYOUT])
def test_lower_max_rows_keeps_most_recently_updated_rows(directory, tmp_path, layout):
    model = ShardedModel(specs=[dataclasses.replace(ITEMS, max_age=50)])
    model.train_step(range(100)).train_step(range(20, 30)).save_checkpoint(directory)
    spec = dataclasses.replace(ITEMS, optimizer=layout, max_rows=10)
    assert load_model(tmp_path, [spec], shard_count=1).list_ids("items") == list(range(20, 30))


def test_version_1_fixture_is_valid_source():
    url = Path(__file__).with_name("version-1")
    loaded = load_model(url, list(open_source(url).specs.values()), shard_count=3)
    assert loaded.read_rows("items", [-1, 1]).tolist() == [[2.5, 2.5], [4.25, 4.25]]


def test_shards_read_version_that_coordinator_opened(directory, model, tmp_path):
    model.save_checkpoint(directory)
    export_path = export_checkpoint(tmp_path).path
    version, export_source = open_source(tmp_path).version, open_source(export_path)
    model.train_step(range(700)).save_checkpoint(directory)
    export_checkpoint(tmp_path)
    assert open_source(tmp_path, version).count_rows("items") == 600
    with pytest.raises(CheckpointError, match="replaced"):
        open_source(export_path, version)
    with pytest.raises(CheckpointError, match="replaced"):
        export_source.read_dense_states({WEIGHTS: (0, 10)})


def test_corrupt_checkpoint_is_skipped_and_listed(directory, model, tmp_path):
    names = [model.train_step([1]).save_checkpoint(directory).name for _ in range(2)]
    (tmp_path / names[1] / "damaged.txt").touch()
    source = open_source(tmp_path)
    assert [source.version, *(corruption.name for corruption in source.skipped)] == names


def test_directory_with_only_export_is_source(directory, model, tmp_path):
    model.save_checkpoint(directory)
    export_checkpoint(tmp_path, f"{tmp_path}/exported/")
    assert open_source(tmp_path / "exported").count_rows("items") == 600


def test_path_without_model_is_rejected(tmp_path):
    (tmp_path / "model.pt").write_text("not an export")
    messages = {"": "no published checkpoint", "x": "does not exist", "model.pt": "is not a"}
    for name, message in messages.items():
        with pytest.raises(CheckpointError, match=message):
            open_source(tmp_path / name)


def match(spec, patterns=(), has_optimizer_state=True):
    return match_table(spec, {"w": WEIGHTS, "items": ITEMS}, patterns, has_optimizer_state)


@pytest.mark.parametrize(
    "spec",
    [
        dataclasses.replace(WEIGHTS, shape=(30, 20)),
        dataclasses.replace(ITEMS, dim=8),
        SparseSpec("w", 30, ADAM.get_state_layout()),
    ],
)
def test_changed_shape_requires_exclusion(spec):
    with pytest.raises(MismatchError, match=f"--init-exclude '{spec.name}'"):
        match(spec, ["other*"])
    assert match(spec, ["[iw]*"]).source_spec is None


def test_notes_list_everything_that_is_not_taken():
    assert match(dataclasses.replace(ITEMS, optimizer=optim.AdamW().get_state_layout())).notes == ()
    assert "not in the source" in match(DenseSpec("new", (), ADAGRAD_LAYOUT)).notes[0]
    assert "excluded" in match(DenseSpec("a[0]", (), ADAGRAD_LAYOUT), ["a[0]"]).notes[0]
    assert "Adam to Adagrad" in match(dataclasses.replace(ITEMS, optimizer=ADAGRAD_LAYOUT)).notes[0]
    assert "an export has none" in match(ITEMS, has_optimizer_state=False).notes[0]
    assert "seed changed" in match(dataclasses.replace(ITEMS, seed=4)).notes[0]


@pytest.mark.parametrize("source_catches_up", [False, True])
@pytest.mark.parametrize(
    "optimizer", [optim.Adam(), optim.Adam(catch_up_decay=True), optim.SGD(catch_up_decay=True)]
)
def test_rows_keep_their_pending_decay(directory, tmp_path, source_catches_up, optimizer):
    source_optimizer = optim.Adam(weight_decay=0.1, catch_up_decay=source_catches_up)
    source = ShardedModel(1, [SparseSpec("items", 4, source_optimizer.get_state_layout())])
    source_table, ids = source.sparse_tables[0]["items"], np.arange(5)
    for step in ids:
        gradient, hyperparameters = np.ones(4, "float32"), source_optimizer.pack_hyperparameters(0)
        source_table.apply_gradients(ids[step : step + 1], gradient, hyperparameters)
    source.save_checkpoint(directory)
    loaded = load_model(tmp_path, [SparseSpec("items", 4, optimizer.get_state_layout())], 1)
    assert np.array_equal(loaded.read_rows("items", ids), source.read_rows("items", ids))
    if isinstance(optimizer, optim.Adam):
        state = loaded.sparse_tables[0]["items"].read_optimizer_state(ids)
        assert np.array_equal(state, source_table.read_optimizer_state(ids))
