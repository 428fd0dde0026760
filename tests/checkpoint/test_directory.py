import pytest
from fsspec.implementations.memory import MemoryFileSystem

from psstrategy.checkpoint import CheckpointDirectory, CorruptCheckpointError
from psstrategy.checkpoint.manifest import MAX_INCREMENT_COUNT
from psstrategy.errors import CheckpointError
from psstrategy.tables import SparseSpec
from tests.checkpoint.sharded_model import ADAM, ShardedModel, flip_bit, get_first_file


def get_names(*manifests):
    return {manifest.name for manifest in manifests}


def list_entries(root):
    return {path.name for path in root.iterdir()}


def test_checkpoints_are_ordered_by_publication_even_if_step_decreases(directory, model, tmp_path):
    model.step = 1000
    model.save_checkpoint(directory)
    model.step = 9
    model.save_checkpoint(CheckpointDirectory(tmp_path))
    assert [manifest.job["step"] for manifest in directory.list_candidates()] == [9, 1000]


def test_unpublished_checkpoint_is_skipped_and_later_pruned(directory, model, tmp_path):
    model.write_parts(directory, directory.create_name(1))
    assert list(directory.list_candidates()) == []
    manifest = model.save_checkpoint(directory)
    assert list_entries(tmp_path) == get_names(manifest)


def test_pruning_keeps_latest_two_chains(directory, model, tmp_path):
    manifests = [
        model.train_step([step]).save_checkpoint(directory, changed_only=step % 3 > 0)
        for step in range(8)
    ]
    assert list_entries(tmp_path) == get_names(*manifests[3:])
    assert list(directory.list_candidates()) == manifests[:2:-1]


def test_pruning_preserves_unrecognized_files(directory, model, tmp_path):
    oldest_path = tmp_path / model.save_checkpoint(directory).name
    (tmp_path / "checkpoint-1").mkdir()
    user_files = [
        oldest_path / "notes.txt",
        tmp_path / "checkpoint-1/manifest.json",
        tmp_path / "a.txt",
    ]
    for path in user_files:
        path.write_text("user data")
    for _ in range(3):
        model.save_checkpoint(directory)
    assert all(path.exists() for path in user_files)
    assert list_entries(oldest_path) == {"notes.txt"}


def test_corrupt_checkpoint_is_never_kept_as_fallback(directory, model, tmp_path):
    valid, corrupt = model.save_checkpoint(directory), model.save_checkpoint(directory)
    flip_bit(get_first_file(tmp_path, corrupt))
    with pytest.raises(CorruptCheckpointError):
        ShardedModel.from_checkpoint(directory, corrupt)
    resumed = model.save_checkpoint(CheckpointDirectory(tmp_path))
    assert list_entries(tmp_path) == get_names(valid, corrupt, resumed)
    last = model.save_checkpoint(directory)
    assert list_entries(tmp_path) == get_names(resumed, last)


def test_max_increment_count_requires_full_checkpoint(directory):
    model = ShardedModel(1, [SparseSpec("t", 4, ADAM.get_state_layout())]).train_step(range(600))
    needs_full = [
        model.train_step([1]).save_checkpoint(directory, changed_only=True).needs_full_checkpoint()
        for _ in range(MAX_INCREMENT_COUNT + 1)
    ]
    assert needs_full == [False] * MAX_INCREMENT_COUNT + [True]


def test_large_increments_require_full_checkpoint(directory, model):
    model.save_checkpoint(directory)
    assert (
        model.train_step(range(500))
        .save_checkpoint(directory, changed_only=True)
        .needs_full_checkpoint()
    )


@pytest.mark.parametrize(
    ("changed_only", "part_slice", "message"),
    [
        (True, slice(2), "requires a parent"),
        (False, slice(1, 2), "one part from each shard"),
        (False, slice(1), "table 'w' is incomplete"),
    ],
)
def test_incomplete_parts_are_not_published(directory, model, changed_only, part_slice, message):
    valid, name = model.save_checkpoint(directory), directory.create_name(1)
    parts = model.write_parts(directory, name, changed_only)[part_slice]
    with pytest.raises(CheckpointError, match=message):
        directory.publish(name, parent=None, specs=model.specs, job={}, parts=parts)
    assert list(directory.list_candidates()) == [valid]


def test_probe_detects_whether_directory_is_shared(tmp_path):
    directory = CheckpointDirectory(tmp_path / "new" / "run [1]*")
    probe_name = directory.write_probe()
    assert CheckpointDirectory(f"file://{tmp_path}/new/run [1]*/").has_probe(probe_name)
    assert not CheckpointDirectory(tmp_path / "other").has_probe(probe_name)
    directory.remove_probe(probe_name)
    assert list_entries(tmp_path / "new" / "run [1]*") == set()


def test_regular_file_is_rejected_as_checkpoint_directory(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match=f"{tmp_path}/file is a file"):
        CheckpointDirectory(tmp_path / "file").write_probe()


def test_client_exception_is_translated_to_checkpoint_error(monkeypatch):
    def fail_listing(*args, **kwargs):
        raise LookupError("no credentials")

    monkeypatch.setattr(MemoryFileSystem, "ls", fail_listing)
    with pytest.raises(CheckpointError, match=r"cannot list memory://.*no credentials"):
        CheckpointDirectory("memory://bucket").list_candidates()


def test_path_traversal_in_names_is_rejected(tmp_path):
    (tmp_path / "elsewhere").touch()
    directory = CheckpointDirectory(tmp_path / "saved")
    directory.write_probe()
    assert not directory.has_probe("../elsewhere")
    directory.remove_probe("../elsewhere")
    assert (tmp_path / "elsewhere").exists()
    for method in (directory.discard, directory.read_manifest):
        with pytest.raises(ValueError, match="invalid name"):
            method("../elsewhere")
    with pytest.raises(ValueError, match="invalid name"):
        directory.write_part("../elsewhere", 0, {}, {})
