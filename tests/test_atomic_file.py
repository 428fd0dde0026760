import os

import pytest

from psstrategy.atomic_file import replace_atomically


def test_failed_write_preserves_old_content_and_leaves_no_temporary_file(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyError), replace_atomically(path) as temporary_path:
        temporary_path.write_text("new")
        raise KeyError
    assert [entry.read_text() for entry in tmp_path.iterdir()] == ["old"]


def test_durable_replacement_syncs_file_before_rename_and_directory_after(tmp_path, monkeypatch):
    path, syncs = tmp_path / "file", []
    monkeypatch.setattr(
        os, "fsync", lambda descriptor: syncs.append((os.fstat(descriptor).st_ino, path.exists()))
    )
    with replace_atomically(path, durable=True) as temporary_path:
        temporary_path.write_text("new")
    assert syncs == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]
