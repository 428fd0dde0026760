import itertools
import shutil
import tracemalloc
from pathlib import Path

import fsspec
import numpy as np
import pytest

from psstrategy.checkpoint import (
    CheckpointDirectory,
    Manifest,
    OwnershipError,
    delete_rows,
    export_checkpoint,
    export_file,
    load_export,
    ownership,
)
from psstrategy.checkpoint.inspection import inspect_checkpoints, is_valid
from psstrategy.checkpoint.location import CheckpointLocation
from psstrategy.checkpoint.reader import plan_reads, read_blocks
from psstrategy.checkpoint.storage import Storage
from psstrategy.errors import CheckpointError
from psstrategy.tables import SparseSpec
from tests.checkpoint.sharded_model import (
    ADAM,
    DEFAULT_SPECS,
    ShardedModel,
    flip_bit,
    get_first_file,
)
from tests.support import s3_server

# Their bytes occur in a file only as ids.
IDS = np.random.default_rng(0).integers(-(2**63), 2**63, 240)
USERS = SparseSpec("users", 2, ADAM.get_state_layout(), admit_after=2, max_age=3)
DELETED_IDS = IDS[::7]


def save_history(url, has_older_chain=False):
    """Save a chain in which rows are admitted, updated, evicted and admitted again."""
    directory, model = CheckpointDirectory(url), ShardedModel(specs=[DEFAULT_SPECS[0], USERS])
    model.train_step(IDS[:200]).train_step(IDS[:150])
    if has_older_chain:
        model.save_checkpoint(directory)
    model.train_step(IDS[100:160]).train_step(IDS[:120]).save_checkpoint(directory)
    model.train_step(IDS[:50]).train_step(IDS[220:]).save_checkpoint(directory, changed_only=True)
    model.train_step(IDS[140:230]).save_checkpoint(directory, changed_only=True)
    return directory


def read_model(directory, manifest):
    """Return the dense table, each row with its state and timestamp, and the admission counts."""
    model = ShardedModel.from_checkpoint(directory, manifest)
    rows, counts = {}, {}
    for tables in model.sparse_tables:
        snapshot = tables["users"].create_snapshot()
        while chunk := snapshot.pop_chunk(1 << 20):
            rows |= {i: (row.tobytes(), stamp) for i, row, stamp in zip(*chunk, strict=True)}
        admission = snapshot.admission_counts
        counts |= dict(zip(admission["recent_ids"], admission["recent_counts"], strict=True))
    assert len(rows) == sum(part["sparse"]["users"]["rows"] for part in manifest.parts)
    return model.read_dense("w").tobytes(), rows, counts


def read_models(url):
    directory = CheckpointDirectory(url)
    manifests = list(directory.list_candidates())
    assert all(isinstance(manifest, Manifest) for manifest in manifests)
    return {manifest.name: read_model(directory, manifest) for manifest in manifests}


def drop_deleted_ids(models):
    return {
        name: (dense, *({i: by_id[i] for i in by_id.keys() - {*DELETED_IDS}} for by_id in sparse))
        for name, (dense, *sparse) in models.items()
    }


def read_files(url):
    file_system, root = fsspec.url_to_fs(str(url), use_listings_cache=False)
    infos = file_system.find(root, detail=True)
    return {path: file_system.cat_file(path) for path in infos if not infos[path].get("islink")}


def assert_no_bytes_remain(url, models):
    content = b"".join(read_files(url).values())
    assert IDS[1].tobytes() in content
    for row_id in DELETED_IDS:
        assert row_id.tobytes() not in content
    deleted_rows = [rows[i][0] for _, rows, _ in models.values() for i in rows.keys() & DELETED_IDS]
    kept_rows = {
        row for _, rows, _ in drop_deleted_ids(models).values() for row, _ in rows.values()
    }
    assert all(row not in content for row in set(deleted_rows) - kept_rows)


@pytest.fixture(params=["local", "memory", "s3"])
def url(request, tmp_path, memory_url):
    if request.param != "s3":
        yield str(tmp_path) if request.param == "local" else memory_url
        return
    with s3_server.serve_s3():
        yield f"s3://{s3_server.BUCKET}/job"


def test_rows_state_and_counts_leave_every_checkpoint_and_export(url, monkeypatch):
    monkeypatch.setattr(export_file, "CHUNK_BYTES", 1000)
    save_history(url, has_older_chain=not url.startswith("s3"))
    export_checkpoint(url)
    models, export = read_models(url), load_export(url)
    result = delete_rows(url, "users", DELETED_IDS)

    assert read_models(url) == drop_deleted_ids(models)
    assert_no_bytes_remain(url, models)
    stored_ids = [rows.keys() & DELETED_IDS for _, rows, _ in models.values()]
    assert result.found_count == len(set().union(*stored_ids)) < result.id_count
    assert sorted(result.row_counts.values()) == sorted(map(len, [*stored_ids, stored_ids[0]]))
    is_kept = ~np.isin(export.sparse["users"][0], DELETED_IDS)
    for actual, original in zip(
        load_export(url).sparse["users"], export.sparse["users"], strict=True
    ):
        assert np.array_equal(actual, original[is_kept])
    assert np.array_equal(load_export(url).dense["w"], export.dense["w"])
    files = read_files(url)
    assert delete_rows(url, "users", DELETED_IDS).found_count == 0
    assert read_files(url) == files


class SimulatedInterruption(BaseException):
    pass


def test_crash_at_any_write_leaves_valid_checkpoints_and_second_run_completes(
    tmp_path, monkeypatch
):
    save_history(tmp_path / "original")
    models = read_models(tmp_path / "original")
    expected_models = drop_deleted_ids(models)
    remaining_writes = [-1]

    def count_write(method):
        def write_or_crash(storage, path, *args):
            remaining_writes[0] -= 1
            if remaining_writes[0] == 0:
                raise SimulatedInterruption
            return method(storage, path, *args)

        return write_or_crash

    for name in ("write_file", "write_atomically", "remove_file"):
        monkeypatch.setattr(Storage, name, count_write(getattr(Storage, name)))
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    for write_count in itertools.count(1):
        root = shutil.copytree(tmp_path / "original", tmp_path / str(write_count))
        remaining_writes[0] = write_count
        try:
            delete_rows(root, "users", DELETED_IDS)
            break
        except SimulatedInterruption:
            for name, model in read_models(root).items():
                assert model in (models[name], expected_models[name])
        delete_rows(root, "users", DELETED_IDS)
        assert read_models(root) == expected_models
        assert_no_bytes_remain(root, models)
    assert write_count > 20


def test_renamed_copied_and_incomplete_entries_are_covered(tmp_path):
    directory = save_history(tmp_path)
    models = read_models(tmp_path)
    latest, *_, base = models
    shutil.copytree(tmp_path / latest, tmp_path / "best")
    shutil.copytree(tmp_path / base, tmp_path / "backups" / "monday" / base)
    (tmp_path / "latest").symlink_to(latest)
    export_checkpoint(tmp_path, tmp_path / "exports" / "model.bin")
    shutil.copy(tmp_path / "exports" / "model.bin", tmp_path / ".model.0123456789abcdef.partial")
    (tmp_path / "notes.txt").write_text("kept")
    model = ShardedModel.from_checkpoint(directory)
    model.write_parts(directory, directory.create_name(9))

    result = delete_rows(tmp_path, "users", DELETED_IDS)
    assert_no_bytes_remain(tmp_path, models)
    assert len(result.removed_paths) == 2
    assert (tmp_path / "notes.txt").read_text() == "kept"
    for path in (tmp_path, tmp_path / "best", tmp_path / "backups" / "monday"):
        assert all(map(is_valid, inspect_checkpoints(path)["checkpoints"]))


def test_other_tables_keep_same_ids_and_all_rows_can_be_deleted(directory, tmp_path):
    model = ShardedModel(specs=[*DEFAULT_SPECS, USERS]).train_step(IDS).train_step(IDS)
    model.save_checkpoint(directory)
    export_checkpoint(tmp_path)
    delete_rows(tmp_path, "users", IDS)
    restored = ShardedModel.from_checkpoint(directory, shard_count=3)
    assert restored.dump_tables() == {**model.dump_tables(), "users": ([], b"")}
    export = load_export(tmp_path)
    assert [len(export.sparse[name][0]) for name in ("users", "items")] == [0, len(IDS)]


def test_version_1_fixture_supports_deletion(tmp_path):
    root = shutil.copytree(Path(__file__).with_name("version-1"), tmp_path / "copy")
    assert delete_rows(root, "items", [1]).found_count == 1
    assert ShardedModel.from_checkpoint(CheckpointDirectory(root)).list_ids("items") == [-1]


def test_running_job_is_named_and_nothing_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(ownership, "RENEWAL_INTERVAL_SECONDS", 1000)
    directory = save_history(tmp_path)
    directory.acquire_ownership("job")
    files = read_files(tmp_path)
    with pytest.raises(OwnershipError, match=r"in use by a running job \(process \d+"):
        delete_rows(tmp_path, "users", DELETED_IDS)
    assert read_files(tmp_path) == files
    directory.release_ownership()


@pytest.mark.parametrize("fault", ["checksum", "manifest", "link", "export"])
def test_entry_that_cannot_be_rewritten_is_named_and_nothing_changes(tmp_path, fault):
    root = tmp_path / "job"
    oldest = list(save_history(root).list_candidates())[-1]
    name = oldest.name
    if fault == "checksum":
        flip_bit(get_first_file(root, oldest))
    elif fault == "manifest":
        shutil.copytree(root / name, root / "copy", ignore=shutil.ignore_patterns("*.json"))
        name = "copy"
    elif fault == "link":
        (root / "link").symlink_to(shutil.copytree(root / name, tmp_path / "other"))
        name = "link"
    else:
        path = Path(export_checkpoint(root).path)
        path.write_bytes(path.read_bytes()[:-1])
        name = path.name
    files = read_files(tmp_path)
    with pytest.raises(CheckpointError, match=f"no rows were deleted.*{name}"):
        delete_rows(root, "users", DELETED_IDS)
    assert read_files(tmp_path) == files


def test_wrong_table_or_path_is_rejected(tmp_path):
    name = next(save_history(tmp_path / "job").list_candidates()).name
    with pytest.raises(ValueError, match=r"no sparse table 'w'; it has \['users'\]"):
        delete_rows(tmp_path / "job", "w", [1])
    with pytest.raises(CheckpointError, match="is one checkpoint"):
        delete_rows(tmp_path / "job" / name, "users", [1])
    for path in (tmp_path, tmp_path / "missing"):
        with pytest.raises(CheckpointError, match="contains no checkpoint"):
            delete_rows(path, "users", [1])
    assert not (tmp_path / "missing").exists()


def test_reader_restarts_when_deletion_replaces_its_files(tmp_path):
    save_history(tmp_path)
    location, read_count = CheckpointLocation(tmp_path), itertools.count()

    def count_blocks(manifest):
        if next(read_count) == 0:
            delete_rows(tmp_path, "users", DELETED_IDS)
        return len(list(read_blocks(location.storage, plan_reads(manifest))))

    assert all(isinstance(result, int) for result in location.read_checkpoints(count_blocks))


def test_memory_does_not_grow_with_table(directory, tmp_path, monkeypatch):
    monkeypatch.setattr(export_file, "CHUNK_BYTES", 1 << 14)
    monkeypatch.setattr("psstrategy.checkpoint.writer.BLOCK_BYTES", 1 << 16)
    spec = SparseSpec("users", 64, ADAM.get_state_layout())
    model = ShardedModel(specs=[spec]).train_step(range(10_000))
    size_bytes = model.save_checkpoint(directory).size_bytes
    export_checkpoint(tmp_path)
    tracemalloc.start()
    delete_rows(tmp_path, "users", range(0, 10_000, 20))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < size_bytes / 5
