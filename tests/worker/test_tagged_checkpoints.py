"""`job.save(tag=...)`, and the commands that read its checkpoints."""

import json
from pathlib import Path

import numpy as np
import pytest

import psstrategy as ps
from psstrategy.checkpoint import delete_rows, export_checkpoint, load_export
from psstrategy.checkpoint.directory import CheckpointDirectory
from psstrategy.checkpoint.inspection import inspect_checkpoints
from psstrategy.cli import main
from tests.cluster import MODES, Counter, train

IDS = np.arange(100)


def declare_table(job):
    return job.sparse("users", 1, ps.optim.SGD(lr=1), init_std=0)


def add_to_row(job, table, row_id):
    job.push({table: ps.Rows([row_id], [[-1.0]])})


def read_rows(path, tmp_path):
    export_path = export_checkpoint(path, tmp_path / "model.safetensors").path
    return load_export(export_path).lookup("users", IDS)[:, 0]


@pytest.mark.parametrize("is_local", [True, False])
def test_tag_is_replaced_by_the_same_tag_and_never_pruned(is_local, tmp_path):
    directory = str(tmp_path / "saved") if is_local else f"memory://{tmp_path.name}"
    with ps.connect(checkpoint_dir=directory) as job:
        table = declare_table(job)
        job.push({table: ps.Rows(IDS, np.zeros((100, 1)))})
        first_path = job.save(tag="first")
        for row_id in range(40):
            add_to_row(job, table, row_id)
            latest_path = job.save()
            if row_id in (1, 2):
                best_path = job.save(tag="best")
    sums = [read_rows(path, tmp_path).sum() for path in (first_path, best_path, latest_path)]
    assert sums == [0, 3, 40] and best_path.endswith("/tags/best")
    assert len(inspect_checkpoints(best_path)["checkpoints"]) == 1


def test_increment_after_a_tag_has_the_rows_that_changed_before_it(tmp_path):
    with ps.connect(checkpoint_dir=tmp_path / "saved") as job:
        table = declare_table(job)
        job.push({table: ps.Rows(IDS, -np.ones((100, 1)))})
        job.save(tag="best")
        add_to_row(job, table, 0)
    assert read_rows(tmp_path / "saved", tmp_path).sum() == 101


@pytest.mark.parametrize("mode", MODES)
def test_workers_that_all_save_a_tag_write_it_once(mode, tmp_path):
    def script(job):
        table, counter = declare_table(job), Counter()
        job.track("counter", counter)
        for batch in job.batches(6, 1):
            add_to_row(job, table, batch[0])
        counter.value = job.rank + 1
        return job.save(tag="best"), table.pull(IDS)[:, 0]

    results = train(script, mode, workers=3, servers=2, checkpoint_dir=str(tmp_path / "saved"))
    path, rows = results[0]
    assert [entry.name[:17] for entry in Path(path).iterdir()] == ["checkpoint-000001"]
    np.testing.assert_array_equal(read_rows(path, tmp_path), rows)


def test_failed_save_keeps_the_last_checkpoint_of_the_tag(tmp_path, monkeypatch):
    def write_part_or_fail(directory, *arguments):
        part = write_part(directory, *arguments)
        if directory.tag:
            raise ps.CheckpointError("the disk is full")
        return part

    write_part = CheckpointDirectory.write_part
    with ps.connect(checkpoint_dir=tmp_path / "saved") as job:
        table = declare_table(job)
        add_to_row(job, table, 0)
        path = job.save(tag="best")
        add_to_row(job, table, 1)
        monkeypatch.setattr(CheckpointDirectory, "write_part", write_part_or_fail)
        with pytest.raises(ps.CheckpointError, match="disk is full"):
            job.save(tag="best")
    assert read_rows(path, tmp_path).sum() == len(list(Path(path).iterdir())) == 1


def test_resumed_script_does_not_tag_the_later_model_in_a_finished_epoch(tmp_path):
    for epoch_count in (2, 3):
        with ps.connect(checkpoint_dir=tmp_path / "saved") as job:
            table = declare_table(job)
            for epoch in range(epoch_count):
                for _ in job.batches(1, 1):
                    add_to_row(job, table, epoch)
                job.save(tag=f"epoch={epoch}")
    tags = inspect_checkpoints(tmp_path / "saved")["tags"]
    assert {tag: report["step"] for tag, report in tags.items()} == {
        f"epoch={epoch}": epoch + 1 for epoch in range(3)
    }


def test_inspect_and_delete_rows_cover_the_tags(tmp_path, capsys):
    directory = tmp_path / "saved"
    with ps.connect(checkpoint_dir=directory) as job:
        job.push({declare_table(job): ps.Rows(IDS, -np.ones((100, 1)))})
        path = job.save(tag="best")
    delete_rows(directory, "users", [1, 2])
    assert read_rows(path, tmp_path).sum() == 98
    assert main(["checkpoint", "inspect", str(directory), "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert (list(document["tags"]), document["unrecognized"]) == (["best"], [])
    next(Path(path).glob("*/shard-*")).write_bytes(b"")
    assert main(["checkpoint", "inspect", str(directory)]) == 1
    assert "tags/best/checkpoint-000001" in capsys.readouterr().out


def test_new_job_starts_from_a_tag(tmp_path):
    with ps.connect(checkpoint_dir=tmp_path) as job:
        table = declare_table(job)
        add_to_row(job, table, 0)
        path = job.save(tag="best")
        add_to_row(job, table, 1)
    with ps.connect(init_from=path) as job:
        assert declare_table(job).pull([0, 1]).tolist() == [[1], [0]]


def test_invalid_tag_raises_before_anything_is_written(tmp_path):
    with ps.connect(checkpoint_dir=tmp_path) as job:
        for tag in ("", "..", "../best", "a/b", "best\n", "x" * 101):
            with pytest.raises(ValueError, match="invalid tag"):
                job.save(tag=tag)
        with pytest.raises(TypeError, match="tag must be a string"):
            job.save(tag=3)
    assert not (tmp_path / "tags").exists()
