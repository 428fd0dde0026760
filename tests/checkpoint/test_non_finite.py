import json

import numpy as np
import pytest

import psstrategy as ps
from psstrategy.checkpoint import NonFiniteCheckpointError, export_checkpoint, load_export, writer
from psstrategy.checkpoint.inspection import inspect_checkpoints
from psstrategy.cli import main
from tests.checkpoint.sharded_model import ADAM, ShardedModel


def set_dense_value(model, field, value):
    store = next(
        store
        for store, ranges in zip(model.dense_stores, model.dense_ranges, strict=True)
        if "w" in ranges
    )
    state = store.export_state(0)
    getattr(state, field)[..., -1] = value
    store.load_state(0, state)


def set_row_to_nan(model):
    table = model.sparse_tables[1]["items"]
    gradients = np.full((1, 4), np.nan, "float32")
    table.apply_gradients(table.list_ids()[-1:], gradients, ADAM.pack_hyperparameters(0))


@pytest.fixture
def disable_write_check(monkeypatch):
    """Earlier releases published checkpoints with non-finite values."""
    monkeypatch.setattr(writer, "has_non_finite_value", lambda tensors: False)


@pytest.mark.parametrize("changed_only", [False, True])
@pytest.mark.parametrize(
    ("diverge", "table_name"),
    [
        (lambda model: set_dense_value(model, "values", -np.inf), "w"),
        (lambda model: set_dense_value(model, "state", np.inf), "w"),
        (set_row_to_nan, "items"),
    ],
)
def test_non_finite_checkpoint_is_not_published(
    directory, model, diverge, table_name, changed_only
):
    finite, expected_tables = model.save_checkpoint(directory), model.dump_tables()
    diverge(model)
    with pytest.raises(NonFiniteCheckpointError, match=f"step 1 .* in table '{table_name}'"):
        model.save_checkpoint(directory, changed_only)
    assert list(directory.list_candidates()) == [finite]
    assert ShardedModel.from_checkpoint(directory).dump_tables() == expected_tables


def test_overflow_on_server_fails_save_and_keeps_finite_checkpoint(tmp_path):
    error = pytest.raises(ps.CheckpointError, match="infinite values in table 'weight'")
    with error, ps.connect(checkpoint_dir=str(tmp_path)) as job:
        weight = job.dense("weight", np.zeros(4, "float32"), ps.optim.SGD(lr=1))
        for _ in range(4):
            job.push({weight: np.full(4, 2.0**127, "float32")})
            job.save()
    assert load_export(export_checkpoint(tmp_path).path).dense["weight"][0] == -(2.0**127)
    assert len(list(tmp_path.glob("checkpoint-*"))) == 1


def test_commands_skip_non_finite_checkpoint_unless_it_is_named(
    directory, model, tmp_path, capsys, disable_write_check
):
    finite = model.save_checkpoint(directory)
    set_row_to_nan(model)
    diverged = model.save_checkpoint(directory, changed_only=True)
    assert main(["checkpoint", "inspect", str(tmp_path)]) == 1
    output = capsys.readouterr().out
    assert f"{diverged.name}  NON-FINITE: NaN or infinite values in table 'items'" in output
    assert f"Latest valid checkpoint: {finite.name}" in output
    assert main(["checkpoint", "inspect", str(tmp_path), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["newest_sound"] == finite.name
    assert export_checkpoint(tmp_path).checkpoint_name == finite.name
    assert main(["checkpoint", "export", str(tmp_path / diverged.name)]) == 0
    assert "infinite values in table 'items'" in capsys.readouterr().err
    assert np.isnan(load_export(tmp_path).sparse["items"][1]).any()


def test_inspect_attributes_blocks_of_shared_file_to_checkpoints_that_use_them(
    directory, tmp_path, disable_write_check
):
    model = ShardedModel().train_step(range(9))
    set_dense_value(model, "values", np.nan)
    set_row_to_nan(model)
    model.save_checkpoint(directory)
    set_dense_value(model, "values", 0)
    model.save_checkpoint(directory, changed_only=True)
    reports = inspect_checkpoints(tmp_path)["checkpoints"]
    assert [report["non_finite_tables"] for report in reports] == [["items"], ["items", "w"]]
