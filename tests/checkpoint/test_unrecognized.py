import json
import re
import shutil

import numpy as np
import pytest

import psstrategy as ps
from psstrategy.checkpoint import CheckpointDirectory, export_checkpoint, load_export
from psstrategy.checkpoint.storage import Storage, StorageError
from psstrategy.cli import main
from psstrategy.errors import CheckpointError
from tests.checkpoint.sharded_model import ShardedModel


def read_files(root):
    return {path: path.read_bytes() for path in root.rglob("*") if path.is_file()}


def assert_job_is_refused(path, root, message):
    original_files = read_files(root)
    with pytest.raises(CheckpointError, match=message) as error_info:
        CheckpointDirectory(path).write_probe()
    with pytest.raises(CheckpointError, match=message):
        CheckpointDirectory(path).acquire_ownership("job")
    assert read_files(root) == original_files
    return str(error_info.value)


def run_job(root, model):
    """Start as a job does, then save often enough to prune everything that can be pruned."""
    directory = CheckpointDirectory(root)
    directory.remove_probe(directory.write_probe())
    return [model.save_checkpoint(directory).name for _ in range(3)]


@pytest.mark.parametrize("variant", ["original", "renamed", "without manifest", "pruned"])
def test_path_of_one_checkpoint_is_refused(directory, model, tmp_path, variant):
    path = tmp_path / model.save_checkpoint(directory).name
    if variant == "pruned":
        shutil.rmtree(path)
    elif variant != "original":
        path = path.rename(tmp_path / "best")
    if variant == "without manifest":
        (path / "manifest.json").unlink()
    assert_job_is_refused(path, tmp_path, f"names one checkpoint.*pass {tmp_path} to resume")


def test_connect_refuses_path_of_one_checkpoint(directory, model, tmp_path):
    with pytest.raises(ps.CheckpointError, match="names one checkpoint"):
        ps.connect(checkpoint_dir=str(tmp_path / model.save_checkpoint(directory).name))


def test_checkpoints_nested_in_checkpoint_are_resumed(directory, model, tmp_path):
    path = tmp_path / model.save_checkpoint(directory).name
    nested = model.train_step([1]).save_checkpoint(CheckpointDirectory(path))
    CheckpointDirectory(path).write_probe()
    assert list(CheckpointDirectory(path).list_candidates()) == [nested]


@pytest.mark.parametrize("checkpoint_count", [1, 2])
def test_renamed_latest_checkpoint_is_refused_with_name_that_resumes(
    directory, model, tmp_path, checkpoint_count
):
    for _ in range(checkpoint_count):
        manifest = model.train_step([1]).save_checkpoint(directory, changed_only=True)
    (tmp_path / manifest.name).rename(tmp_path / "best")
    message = assert_job_is_refused(tmp_path, tmp_path, "best is a renamed checkpoint")
    (tmp_path / "best").rename(tmp_path / re.search(r"rename it to (\S+)", message)[1])
    assert CheckpointDirectory(tmp_path).validate_contents() is None
    assert ShardedModel.from_checkpoint(directory).dump_tables() == model.dump_tables()


def test_copy_without_manifests_is_refused(directory, model, tmp_path):
    for _ in range(2):
        name = model.save_checkpoint(directory).name
    for path in tmp_path.glob("*/manifest.json"):
        path.unlink()
    assert_job_is_refused(tmp_path, tmp_path, r"without a valid manifest\.json.*step 0")
    with pytest.raises(CheckpointError, match="without a valid manifest"):
        export_checkpoint(tmp_path)
    assert (tmp_path / name).exists()


def test_unrecognized_entries_are_reported_and_never_pruned(
    directory, model, tmp_path, caplog, capsys
):
    stripped_name = model.save_checkpoint(directory).name
    shutil.copytree(tmp_path / model.save_checkpoint(directory).name, tmp_path / "best")
    (tmp_path / stripped_name / "manifest.json").unlink()
    (tmp_path / "site").mkdir()
    for path in (tmp_path / "manifest.json", tmp_path / "site/manifest.json"):
        path.write_text('{"name": "a web application"}')
    names = ["best", stripped_name, "manifest.json", "site"]
    original_files = {
        path: content
        for path, content in read_files(tmp_path).items()
        if path.relative_to(tmp_path).parts[0] in names
    }
    export_checkpoint(tmp_path)
    run_job(tmp_path, model)
    assert original_files.items() <= read_files(tmp_path).items()
    assert all(repr(name) in caplog.text for name in names)
    assert main(["checkpoint", "inspect", str(tmp_path), "--json"]) == 0
    assert [entry["name"] for entry in json.loads(capsys.readouterr().out)["unrecognized"]] == names
    assert main(["checkpoint", "inspect", str(tmp_path)]) == 0
    assert "best  unrecognized: a renamed checkpoint" in capsys.readouterr().out


def test_copied_increment_keeps_its_ancestors_and_can_be_exported(directory, model, tmp_path):
    model.save_checkpoint(directory)
    increment = model.train_step([1]).save_checkpoint(directory, changed_only=True)
    shutil.copytree(tmp_path / increment.name, tmp_path / "best")
    expected_rows = model.read_rows("items", [0, 1])
    run_job(tmp_path, model.train_step([0, 1]))
    exported = load_export(export_checkpoint(tmp_path / "best").path)
    assert np.array_equal(exported.lookup("items", [0, 1]), expected_rows)


def test_pruning_does_not_follow_symbolic_links(model, tmp_path):
    name = model.save_checkpoint(CheckpointDirectory(tmp_path / "first")).name
    original_files = read_files(tmp_path / "first")
    (tmp_path / "second").mkdir()
    (tmp_path / "second" / name).symlink_to(tmp_path / "first" / name)
    assert next(CheckpointDirectory(tmp_path / "second").list_candidates()).name == name
    run_job(tmp_path / "second", model)
    assert read_files(tmp_path / "first") == original_files


def test_job_killed_during_first_checkpoint_starts_again(directory, model, tmp_path, caplog):
    model.write_parts(directory, directory.create_name(1))
    names = run_job(tmp_path, model)
    assert sorted(path.name for path in tmp_path.iterdir()) == names[1:]
    assert not caplog.text


def test_interrupted_pruning_is_completed(directory, model, tmp_path, monkeypatch):
    remove_file = Storage.remove_file

    def fail_for_shard_files(self, path):
        if path.endswith(".safetensors"):
            raise StorageError("interrupted")
        remove_file(self, path)

    with monkeypatch.context() as patch:
        patch.setattr(Storage, "remove_file", fail_for_shard_files)
        run_job(tmp_path, model)
    assert len(list(tmp_path.iterdir())) == 3
    names = run_job(tmp_path, model)
    assert sorted(path.name for path in tmp_path.iterdir()) == names[1:]


def test_files_written_after_discard_are_removed(directory, model, tmp_path):
    directory.discard(name := directory.create_name(1))
    model.write_parts(directory, name)
    assert list(tmp_path.iterdir()) == []
