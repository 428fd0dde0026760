import contextlib
import itertools
import json

import fsspec
import numpy as np
import pytest
import safetensors.numpy

from psstrategy.checkpoint import (
    CheckpointDirectory,
    export_checkpoint,
    load_export,
    validate_export_name,
)
from psstrategy.cli import main
from psstrategy.errors import CheckpointError
from psstrategy.tables import DenseSpec, SparseSpec
from tests.checkpoint.sharded_model import ADAM, ShardedModel, flip_bit, get_first_file


def test_safetensors_library_reads_export_of_incremental_chain(directory, model, tmp_path):
    model.save_checkpoint(directory)
    for tables in model.sparse_tables:
        tables["items"].remove(np.array([3, 4]))
    model.train_step([-7, 5]).save_checkpoint(directory, changed_only=True)
    model.train_step([4]).save_checkpoint(directory, changed_only=True)
    tensors = safetensors.numpy.load_file(export_checkpoint(tmp_path).path)
    assert set(tensors) == {"w", "scalar", "empty", "items.ids", "items.values"}
    assert (tensors["scalar"].shape, tensors["empty"].shape) == ((), (0, 3))
    assert np.array_equal(tensors["w"], model.read_dense("w")[0].reshape(20, 30))
    assert tensors["items.ids"].tolist() == [-7, 0, 1, 2, *range(4, 600)]
    assert np.array_equal(
        tensors["items.values"], model.read_rows("items", model.list_ids("items"))
    )


def test_pytorch_reads_export(directory, model, tmp_path):
    load_file = pytest.importorskip("safetensors.torch", exc_type=ImportError).load_file
    model.save_checkpoint(directory)
    tensors = load_file(export_checkpoint(tmp_path).path)
    assert tensors["items.ids"].tolist() == list(range(600))
    assert np.array_equal(tensors["w"].numpy().ravel(), model.read_dense("w")[0])


@pytest.mark.parametrize("row_count", [0, 600])
def test_lookup_matches_training_for_stored_and_missing_ids(directory, tmp_path, row_count):
    model = ShardedModel().train_step(range(row_count))
    model.save_checkpoint(directory)
    export_checkpoint(tmp_path)
    ids = np.array([[599, -1, 2**62], [0, 0, 600]])
    rows = load_export(tmp_path).lookup("items", ids)
    assert np.array_equal(rows, model.read_rows("items", ids.ravel()).reshape(2, 3, 4))


def test_lookup_rejects_invalid_arguments(directory, model, tmp_path):
    model.save_checkpoint(directory)
    exported = load_export(export_checkpoint(tmp_path).path)
    assert exported.lookup("items", []).shape == (0, 4)
    with pytest.raises(ValueError, match=r"no sparse table 'w'.*items"):
        exported.lookup("w", [1])
    with pytest.raises(TypeError, match="'items'"):
        exported.lookup("items", [1.5])


def test_load_export_rejects_other_files(directory, model, tmp_path):
    manifest = model.save_checkpoint(directory)
    with pytest.raises(CheckpointError, match="was not written by"):
        load_export(get_first_file(tmp_path, manifest))
    with pytest.raises(CheckpointError, match="is not safetensors"):
        load_export(tmp_path / manifest.name / "manifest.json")


def test_colliding_tensor_names_are_rejected(directory, tmp_path):
    specs = [
        DenseSpec("t.ids", (1,), ADAM.get_state_layout()),
        SparseSpec("t", 1, ADAM.get_state_layout()),
    ]
    ShardedModel(1, specs).save_checkpoint(directory)
    with pytest.raises(CheckpointError, match=r"'t\.ids'"):
        export_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("dense_name", "sparse_name", "is_collision"),
    [
        ("items.ids", "items", True),
        ("a.b.values", "a.b", True),
        ("items.weight", "items", False),
        ("items", "items.ids", False),
        ("ids", "items", False),
    ],
)
def test_name_collision_is_detected_in_either_declaration_order(
    dense_name, sparse_name, is_collision
):
    specs = [
        DenseSpec(dense_name, (1,), ADAM.get_state_layout()),
        SparseSpec(sparse_name, 1, ADAM.get_state_layout()),
    ]
    for first, second in itertools.permutations(specs):
        validate_export_name(first, {})
        validate_export_name(first, {first.name: first})
        expected = pytest.raises(ValueError, match=f"'{dense_name}'.*'{sparse_name}'")
        with expected if is_collision else contextlib.nullcontext():
            validate_export_name(second, {first.name: first})


def test_metadata_key_is_reserved_for_dense_tables_only():
    validate_export_name(SparseSpec("__metadata__", 1, ADAM.get_state_layout()), {})
    with pytest.raises(ValueError, match="reserves"):
        validate_export_name(DenseSpec("__metadata__", (1,), ADAM.get_state_layout()), {})


@pytest.mark.parametrize(
    ("corrupt_content", "message"),
    [
        (lambda content: content[:-1], "is truncated"),
        (lambda content: content[:20], "is truncated"),
        (lambda content: b"", "is truncated"),
        (lambda content: safetensors.numpy.save({"w": np.ones(1)}), "was not written by"),
    ],
)
def test_load_export_rejects_invalid_remote_file(
    directory, model, tmp_path, memory_url, corrupt_content, message
):
    model.save_checkpoint(directory)
    url = export_checkpoint(tmp_path, f"{memory_url}/model.bin").path
    assert np.array_equal(load_export(url).dense["w"].ravel(), model.read_dense("w")[0])
    file_system = fsspec.filesystem("memory")
    file_system.pipe_file(url, corrupt_content(file_system.cat_file(url)))
    with pytest.raises(CheckpointError, match=message):
        load_export(url)


def test_export_reads_fsspec_url(model, tmp_path):
    model.save_checkpoint(CheckpointDirectory("memory://exported"))
    path = export_checkpoint("memory://exported", tmp_path / "new" / "model.safetensors").path
    fsspec.filesystem("memory").rm("/exported", recursive=True)
    assert np.array_equal(load_export(path).dense["w"].ravel(), model.read_dense("w")[0])


def test_export_command_accepts_path_of_one_checkpoint(directory, model, tmp_path, monkeypatch):
    first, weights = model.save_checkpoint(directory), model.read_dense("w")[0]
    model.train_step([1]).save_checkpoint(directory)
    monkeypatch.chdir(tmp_path)
    assert main(["checkpoint", "export", f"{first.name}/", "old.safetensors"]) == 0
    assert np.array_equal(load_export("old.safetensors").dense["w"].ravel(), weights)


def test_commands_report_corruption_without_modifying_checkpoints(
    directory, model, tmp_path, capsys
):
    valid, corrupt = (
        model.save_checkpoint(directory),
        model.train_step([1]).save_checkpoint(directory),
    )
    flip_bit(path := get_first_file(tmp_path, corrupt))
    original_paths = set(tmp_path.rglob("*"))
    assert main(["checkpoint", "inspect", str(tmp_path)]) == 1
    assert f"DAMAGED: {path}" in capsys.readouterr().out
    assert main(["checkpoint", "export", str(tmp_path)]) == 0
    output = capsys.readouterr()
    assert str(path) in output.err
    assert valid.name in output.out
    assert set(tmp_path.rglob("*")) - original_paths == {tmp_path / "export.safetensors"}


def test_inspect_describes_latest_checkpoint(directory, model, tmp_path, capsys):
    manifest = model.save_checkpoint(directory)
    assert main(["checkpoint", "inspect", str(tmp_path)]) == 0
    assert "'items': sparse, dim 4, 600 rows" in capsys.readouterr().out
    assert main(["checkpoint", "inspect", str(tmp_path), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["newest_sound"] == manifest.name
    assert [(entry["step"], entry["servers"]) for entry in report["checkpoints"]] == [(1, 2)]


@pytest.mark.parametrize("action", ["inspect", "export"])
def test_commands_report_directory_without_checkpoints(tmp_path, capsys, action):
    assert main(["checkpoint", action, str(tmp_path / "typo")]) == 1
    assert "typo contains no published checkpoint" in capsys.readouterr().err
