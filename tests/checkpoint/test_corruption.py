import errno
import itertools
import json
import os
import resource

import pytest
from fsspec.implementations.local import LocalFileSystem

from psstrategy.checkpoint import CheckpointDirectory, CorruptCheckpointError, Corruption
from psstrategy.errors import CheckpointError
from tests.checkpoint.sharded_model import ShardedModel, flip_bit, get_first_file

FILE_FAULTS = {
    "truncated": lambda path: os.truncate(path, path.stat().st_size // 2),
    "emptied": lambda path: os.truncate(path, 0),
    "deleted": lambda path: path.unlink(),
}


@pytest.mark.parametrize("fault", FILE_FAULTS)
def test_corrupt_file_is_reported_and_previous_checkpoint_is_listed(
    directory, model, tmp_path, fault
):
    valid, expected_tables = model.save_checkpoint(directory), model.dump_tables()
    corrupt = model.train_step([1]).save_checkpoint(directory, changed_only=True)
    FILE_FAULTS[fault](path := get_first_file(tmp_path, corrupt))
    corruption, fallback = directory.list_candidates()
    assert corruption.name == corrupt.name
    assert str(path) in corruption.reason
    assert fallback == valid
    assert ShardedModel.from_checkpoint(directory, fallback).dump_tables() == expected_tables


@pytest.mark.parametrize("offset", [0, 20, -1])
def test_checksum_is_verified_before_any_block_is_loaded(directory, model, tmp_path, offset):
    manifest = model.save_checkpoint(directory)
    flip_bit(path := get_first_file(tmp_path, manifest), offset)
    tables = ShardedModel().sparse_tables[0]
    with pytest.raises(CorruptCheckpointError, match=f"{path.name} does not match its checksum"):
        directory.restore(manifest, {}, tables, shard_index=0, shard_count=2)
    assert len(tables["items"]) == 0


@pytest.mark.parametrize(
    "corrupt_text",
    [
        lambda text: text[:100],
        lambda text: b"",
        lambda text: b"[]",
        lambda text: b"\xff" + text,
        lambda text: text.replace(b'"step": 1', b'"step": 2'),
    ],
)
def test_corrupt_manifest_is_reported(directory, model, tmp_path, corrupt_text):
    path = tmp_path / model.save_checkpoint(directory).name / "manifest.json"
    path.write_bytes(corrupt_text(path.read_bytes()))
    (corruption,) = directory.list_candidates()
    assert str(path) in corruption.reason


def test_reformatted_manifest_is_valid(directory, model, tmp_path):
    manifest = model.save_checkpoint(directory)
    path = tmp_path / manifest.name / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()), indent=2), "utf-8-sig", newline="\r\n")
    assert list(directory.list_candidates()) == [manifest]


def test_newer_format_version_raises_and_is_not_skipped(directory, model, tmp_path):
    model.save_checkpoint(directory)
    path = tmp_path / model.save_checkpoint(directory).name / "manifest.json"
    path.write_text(path.read_text().replace('"version": 1', '"version": 3'))
    with pytest.raises(CheckpointError, match=r"version 3.*upgrade"):
        next(directory.list_candidates())


def test_permission_error_is_not_reported_as_corruption(directory, model, monkeypatch):
    model.save_checkpoint(directory)

    def deny_read(self, path, **kwargs):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(LocalFileSystem, "cat_file", deny_read)
    with pytest.raises(CheckpointError, match="Permission denied"):
        next(directory.list_candidates())


def test_corrupt_base_invalidates_only_its_own_chain(directory, model, tmp_path):
    previous = model.save_checkpoint(directory)
    base = model.train_step([1]).save_checkpoint(directory)
    model.train_step([2]).save_checkpoint(directory, changed_only=True)
    get_first_file(tmp_path, base).unlink()
    *corruptions, fallback = directory.list_candidates()
    assert [type(corruption) for corruption in corruptions] == [Corruption, Corruption]
    assert fallback == previous
    with pytest.raises(CheckpointError, match=f"cannot publish.*{base.name}"):
        model.train_step([3]).save_checkpoint(directory, changed_only=True)


@pytest.mark.parametrize("changed_only", [False, True])
def test_write_over_file_size_limit_preserves_previous_checkpoint(
    directory, model, tmp_path, changed_only
):
    valid, expected_tables = model.save_checkpoint(directory), model.dump_tables()
    model.train_step(range(600))
    name, limits = directory.create_name(2), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(CheckpointError, match=f"cannot write.*{name}"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            model.write_parts(directory, name, changed_only)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    directory.discard(name)
    assert [path.name for path in tmp_path.iterdir()] == [valid.name]
    assert ShardedModel.from_checkpoint(directory).dump_tables() == expected_tables


def test_full_disk_at_any_fsync_preserves_published_checkpoints(tmp_path, monkeypatch):
    failure_count = 0
    for first_failing_index in itertools.count():
        directory, model = (
            CheckpointDirectory(tmp_path / str(first_failing_index)),
            ShardedModel(1).train_step(range(50)),
        )
        model.save_checkpoint(directory)
        model.save_checkpoint(directory)
        tables_per_step = {1: model.dump_tables(), 2: model.train_step([1]).dump_tables()}
        call_indices = itertools.count()

        def fake_fsync(
            descriptor, call_indices=call_indices, first_failing_index=first_failing_index
        ):
            if next(call_indices) >= first_failing_index:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fake_fsync)
            try:
                model.save_checkpoint(directory)
            except CheckpointError as error:
                assert "No space left" in str(error)
                failure_count += 1
        for manifest in directory.list_candidates():
            assert (
                ShardedModel.from_checkpoint(directory, manifest).dump_tables()
                == tables_per_step[manifest.job["step"]]
            )
        assert len(list(directory.list_candidates())) >= 2
        if next(call_indices) <= first_failing_index:
            break
    assert failure_count >= 4


def test_files_are_synced_before_manifest_is_published(directory, model, tmp_path, monkeypatch):
    was_published_per_inode = {}

    def fake_fsync(descriptor):
        was_published_per_inode[os.fstat(descriptor).st_ino] = any(tmp_path.glob("*/manifest.json"))

    monkeypatch.setattr(os, "fsync", fake_fsync)
    checkpoint = tmp_path / model.save_checkpoint(directory).name
    assert [was_published_per_inode[path.stat().st_ino] for path in (checkpoint, tmp_path)] == [
        True,
        True,
    ]
    assert not any(was_published_per_inode[path.stat().st_ino] for path in checkpoint.iterdir())
