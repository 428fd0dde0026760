import dataclasses
import random
import shutil
import threading

import numpy as np
import pytest

import psstrategy as ps
from psstrategy import checkpoint
from psstrategy.checkpoint import CheckpointDirectory
from psstrategy.checkpoint.storage import Storage
from psstrategy.serving import ModelReader
from psstrategy.tables import SparseSpec
from tests.checkpoint.sharded_model import ADAM, ShardedModel, flip_bit
from tests.serving.support import delete_rows, dump_model, dump_version
from tests.support.polling import wait_until


def find_row_files(root, manifest):
    return [
        root / manifest.name / file["name"]
        for file in manifest.iter_files()
        if any(block["kind"] == "rows" for block in file["blocks"])
    ]


@pytest.mark.parametrize("seed", range(6))
def test_each_version_equals_its_checkpoint_for_as_long_as_it_is_held(directory, tmp_path, seed):
    rng = random.Random(seed)
    model = ShardedModel()
    model.add_table(SparseSpec("recent", 3, ADAM.get_state_layout(), max_rows=60, admit_after=2))
    model.save_checkpoint(directory)
    reader, held_versions = ModelReader(tmp_path), []
    for index in range(25):
        action = rng.choices(["increment", "full", "reshard", "roll back", "add"], [8, 2, 1, 1, 1])[
            0
        ]
        if action in ("reshard", "roll back"):
            manifest = (
                rng.choice(list(directory.list_candidates())) if action == "roll back" else None
            )
            model = ShardedModel.from_checkpoint(directory, manifest, rng.randint(1, 3))
        elif action == "add":
            model.add_table(SparseSpec(f"new {index}", 2, ADAM.get_state_layout()))
        model.train_step(rng.sample(range(900), rng.randrange(300)))
        delete_rows(model, rng.sample(range(900), rng.randrange(60)))
        manifest = model.save_checkpoint(directory, changed_only=action in ("increment", "add"))
        if rng.random() < 0.7:
            assert reader.refresh() and not reader.refresh()
            version = reader.get_version()
            assert (version.checkpoint_name, reader.step) == (manifest.name, model.step)
            assert version.rows_per_table["items"].row_count == len(model.list_ids("items"))
            held_versions.append((version, dump_model(model)))
    for version, expected in held_versions:
        assert dump_version(version) == expected


def test_refresh_reads_only_new_files_and_writes_nothing(directory, model, tmp_path, monkeypatch):
    model.save_checkpoint(directory)
    reader = ModelReader(tmp_path)
    increment = model.train_step([1, 2]).save_checkpoint(directory, changed_only=True)
    read_paths, read_file = [], Storage.read_with_checksum
    monkeypatch.setattr(
        Storage,
        "read_with_checksum",
        lambda storage, path, buffer: read_paths.append(path) or read_file(storage, path, buffer),
    )
    files = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert reader.refresh()
    assert {path.partition("/")[0] for path in read_paths} == {increment.name}
    assert files == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert 0 <= reader.lag_seconds < 600


@pytest.mark.parametrize("changed_only", [False, True])
@pytest.mark.parametrize("is_parent_kept", [False, True])
def test_corrupt_checkpoint_leaves_the_last_good_version(
    directory, model, tmp_path, caplog, changed_only, is_parent_kept
):
    first = model.save_checkpoint(directory)
    reader, expected = ModelReader(tmp_path), dump_model(model)
    corrupt = model.train_step(range(900)).save_checkpoint(directory, changed_only)
    flip_bit(find_row_files(tmp_path, corrupt)[-2])  # The files before it are applied.
    assert not reader.refresh() and not reader.refresh()
    assert dump_version(reader.get_version()) == expected
    assert corrupt.name in reader.error and "checksum" in reader.error
    assert len(caplog.records) == 1 and f"still showing {first.name}" in caplog.text
    assert not list(tmp_path.rglob("damaged.txt"))
    model = ShardedModel.from_checkpoint(directory, first)
    if is_parent_kept:
        model.last_manifest = first
        for tables in model.sparse_tables:
            tables["items"].create_snapshot().close()
    model.train_step([3]).save_checkpoint(directory, changed_only=is_parent_kept)
    assert reader.refresh() and reader.error is None
    assert dump_version(reader.get_version()) == dump_model(model)


def test_reader_goes_back_for_a_removed_checkpoint_but_not_for_a_corrupt_one(
    directory, model, tmp_path
):
    model.save_checkpoint(directory)
    expected = dump_model(model)
    second = model.train_step(range(900)).save_checkpoint(directory)
    reader = ModelReader(tmp_path)
    find_row_files(tmp_path, second)[0].unlink()
    assert not reader.refresh() and reader.step == 2 and "is missing" in reader.error
    shutil.rmtree(tmp_path / second.name)
    assert reader.refresh() and dump_version(reader.get_version()) == expected


def test_delete_rows_reaches_a_running_reader(directory, model, tmp_path):
    model.save_checkpoint(directory)
    model.train_step([1]).save_checkpoint(directory, changed_only=True)
    reader = ModelReader(tmp_path)
    version_id = reader.get_version().version_id
    checkpoint.delete_rows(tmp_path, "items", [7])
    delete_rows(model, [7])
    assert reader.refresh() and reader.get_version().version_id != version_id
    assert dump_version(reader.get_version()) == dump_model(model)


def test_reader_can_start_before_the_first_checkpoint(model, memory_url):
    with ModelReader(memory_url, refresh_interval_seconds=0.01) as reader:
        with pytest.raises(ps.CheckpointError, match="contains no published checkpoint"):
            reader.lookup("items", [1])
        model.save_checkpoint(CheckpointDirectory(memory_url))
        wait_until(lambda: reader.error is None)
        assert dump_version(reader.get_version()) == dump_model(model)


def test_table_with_a_new_definition_is_reloaded(directory, model, tmp_path):
    model.save_checkpoint(directory)
    reader = ModelReader(tmp_path)
    other = ShardedModel(specs=[dataclasses.replace(model.specs[-1], dim=2, seed=9)])
    other.train_step([5]).save_checkpoint(directory)
    assert reader.refresh() and dump_version(reader.get_version()) == dump_model(other)


def test_concurrent_lookups_never_mix_checkpoints(tmp_path):
    ids, is_finished, seen_values = np.arange(20_000), threading.Event(), []

    def look_up_until_finished():
        while not is_finished.is_set():
            rows = reader.lookup_many({"users": ids, "items": ids})
            seen_values.append(np.unique(list(rows.values())).tolist())

    with ps.connect(checkpoint_dir=tmp_path) as job:
        tables = [job.sparse(name, 4, ps.optim.SGD(lr=1), 0) for name in ("users", "items")]
        job.save()
        reader, thread = ModelReader(tmp_path), threading.Thread(target=look_up_until_finished)
        thread.start()
        for _ in range(4):
            job.push(dict.fromkeys(tables, ps.Rows(ids, -np.ones((len(ids), 4)))))
            job.save()
            reader.refresh()
        wait_until(lambda: seen_values[-1:] == [[4]])
        is_finished.set()
        thread.join()
    assert all(len(values) == 1 for values in seen_values)
    assert seen_values == sorted(seen_values)


@pytest.mark.parametrize("init_std", [0, 0.1])
def test_rows_with_catch_up_decay_equal_the_trainers(tmp_path, init_std):
    with ps.connect(checkpoint_dir=tmp_path) as job:
        optimizer = ps.optim.SGD(lr=0.5, weight_decay=0.1, catch_up_decay=True)
        table = job.sparse("rows", 4, optimizer, init_std)
        job.push({table: ps.Rows(range(4, 999), np.ones((995, 4)))})  # Later ones are increments.
        reader = ModelReader(tmp_path)
        for row_id in range(3):
            job.push({table: ps.Rows([row_id], np.ones((1, 4)))})
            job.save()
            reader.refresh()
            np.testing.assert_array_equal(reader.lookup("rows", range(5)), table.pull(range(5)))


def test_lookup_keeps_shapes_and_names_what_is_wrong(directory, model, tmp_path):
    model.save_checkpoint(directory)
    reader = ModelReader(tmp_path)
    assert reader.lookup("items", np.arange(6).reshape(2, 3).T).shape == (3, 2, 4)
    assert reader.lookup("items", []).shape == (0, 4)
    assert not reader.dense["w"].flags.writeable
    with pytest.raises(ValueError, match=r"no sparse table 'w'; it has \['items'\]"):
        reader.lookup("w", [1])
    with pytest.raises(TypeError, match="table 'items'"):
        reader.lookup("items", [1.5])
