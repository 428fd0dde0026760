import random
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import psstrategy as ps
from psstrategy import cli
from psstrategy.checkpoint import delete_rows, export_checkpoint, load_export, row_sorter
from psstrategy.checkpoint.row_sorter import RowSorter, SpillFile
from psstrategy.tables import DenseSpec, SparseSpec
from tests.checkpoint.sharded_model import ADAM, ShardedModel

LAYOUT = ADAM.get_state_layout()


@pytest.mark.parametrize("seed", range(8))
def test_sorter_keeps_the_last_write_of_each_id(monkeypatch, seed):
    monkeypatch.setattr(row_sorter, "_MERGE_BYTES", 1)
    monkeypatch.setattr(row_sorter, "_SAMPLE_INTERVAL_ROWS", seed + 1)
    monkeypatch.setattr(row_sorter, "_MIN_MERGE_SAMPLES_PER_RUN", 1)
    rng, expected, spill_file = random.Random(seed), {}, SpillFile(None)
    sorter, candidates = RowSorter(spill_file, 1), [-(2**63), 2**63 - 1, *range(-100, 100)]
    for index in range(12):
        ids = rng.sample(candidates, rng.randrange(len(candidates)))
        if rng.random() < 0.3:
            sorter.remove_rows(np.array(ids, np.int64))
            expected = {row_id: value for row_id, value in expected.items() if row_id not in ids}
        else:
            sorter.write_rows(np.array(ids, np.int64), np.full((len(ids), 1), index, np.float32))
            expected |= dict.fromkeys(ids, index)
    chunks = [zip(ids.tolist(), rows[:, 0], strict=True) for ids, rows in sorter.iter_sorted_rows()]
    spill_file.close()
    assert [pair for chunk in chunks for pair in chunk] == sorted(expected.items())


@pytest.mark.parametrize(
    ("dtype", "max_relative_error", "max_size_ratio"),
    [("float32", 0, 1), ("float16", 2**-11, 0.52), ("int8", 0.501 / 127, 0.3)],
)
def test_narrow_export_is_small_close_and_usable_everywhere(
    directory, tmp_path, dtype, max_relative_error, max_size_ratio
):
    specs = [DenseSpec("w", (3,), LAYOUT), SparseSpec("items", 64, LAYOUT)]
    model = ShardedModel(specs=specs).train_step(range(600))
    model.add_table(SparseSpec("unused", 2, LAYOUT))
    model.sparse_tables[0]["items"].write_rows(
        model.sparse_tables[0]["items"].list_ids()[:1], np.zeros(64, np.float32)
    )
    model.save_checkpoint(directory)
    path, ids = tmp_path / "narrow.safetensors", np.arange(-5, 700)
    assert cli.main(["checkpoint", "export", str(tmp_path), str(path), "--dtype", dtype]) == 0
    export_checkpoint(tmp_path)
    assert path.stat().st_size <= max_size_ratio * (tmp_path / "export.safetensors").stat().st_size
    export, expected = load_export(path), model.read_rows("items", ids)
    rows = export.lookup("items", ids)
    tolerances = max_relative_error * np.abs(expected).max(axis=1, keepdims=True)
    assert rows.dtype == np.float32 and (np.abs(rows - expected) <= tolerances).all()
    assert rows[605:].tobytes() == expected[605:].tobytes()
    assert export.dense["w"].tobytes() == model.read_dense("w")[0].tobytes()
    assert export.lookup("unused", [1]).tobytes() == model.read_rows("unused", [1]).tobytes()
    np.testing.assert_array_equal(np.asarray(export.sparse["items"][1]), rows[5:605])
    assert safetensors.numpy.load_file(path)["items.ids"].tolist() == list(range(600))
    with ps.connect(init_from=path) as job:
        np.testing.assert_array_equal(job.sparse("items", 64, ps.optim.SGD()).pull(ids), rows)
    delete_rows(tmp_path, "items", [0])
    np.testing.assert_array_equal(load_export(path).sparse["items"][1][:], rows[6:605])
    np.testing.assert_array_equal(export.lookup("items", ids), rows)  # It maps the replaced file.


def test_export_that_cannot_be_exact_enough_names_the_table(directory, model, tmp_path):
    table = model.sparse_tables[0]["items"]
    table.write_rows(table.list_ids()[:1], np.full(4, 1e5, np.float32))
    model.add_table(DenseSpec("items.scales", (1,), LAYOUT))
    model.save_checkpoint(directory)
    with pytest.raises(ps.CheckpointError, match=r"'items' has the value 100000, .* float16"):
        export_checkpoint(tmp_path, dtype="float16")
    with pytest.raises(ps.CheckpointError, match=r"'items.scales' .* another --dtype"):
        export_checkpoint(tmp_path, dtype="int8")
    with pytest.raises(ValueError, match="dtype must be one of"):
        export_checkpoint(tmp_path, dtype="int4")
    assert [path.name[:10] for path in tmp_path.iterdir()] == ["checkpoint"]


def test_neither_export_nor_load_holds_the_rows_in_memory(directory, tmp_path, monkeypatch):
    monkeypatch.setattr("psstrategy.checkpoint.writer.BLOCK_BYTES", 1 << 19)
    monkeypatch.setattr("psstrategy.checkpoint.writer.FILE_BYTES", 1 << 19)
    monkeypatch.setattr(row_sorter, "_MERGE_BYTES", 1 << 18)
    monkeypatch.setattr(row_sorter, "_SAMPLE_INTERVAL_ROWS", 2)
    row_count, dim = 20_000, 128
    model = ShardedModel(specs=[SparseSpec("items", dim, LAYOUT)]).train_step(range(row_count))
    model.save_checkpoint(directory)
    tracemalloc.start()
    try:
        load_export(export_checkpoint(tmp_path).path).lookup("items", [1])
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 0.5 * row_count * dim * 4
