"""A fixture in format version 1. Never regenerate it: it represents users' existing checkpoints.

Two servers ran four steps of SGD (lr 1, momentum 0.5), and saved in full after the second and
incrementally after the fourth. The gradient of `w` was `-arange(32)`. That of `items` (zero
initial rows, `admit_after=2`, `max_age=2`) was -1 for the ids [-1, 1, 2, 3], the same again,
[-1, 1, 4] and [1]. `seeded` was never updated.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import xxhash

from psstrategy.checkpoint import CheckpointDirectory, export_checkpoint, load_export
from tests.checkpoint.sharded_model import ShardedModel


@pytest.fixture
def fixture_copy(tmp_path):
    return shutil.copytree(Path(__file__).with_name("version-1"), tmp_path / "copy")


@pytest.mark.parametrize("shard_count", [1, 2, 3])
def test_version_1_restores_values_optimizer_state_and_counters(fixture_copy, shard_count):
    model = ShardedModel.from_checkpoint(CheckpointDirectory(fixture_copy), shard_count=shard_count)
    assert model.step == 4
    assert np.array_equal(model.read_dense("w"), np.outer([6.125, -1.875], np.arange(32)))
    tables = [tables["items"] for tables in model.sparse_tables]
    assert {table.update_count for table in tables} == {4}
    chunks = [chunk for table in tables if (chunk := table.create_snapshot().pop_chunk(1 << 20))]
    rows = {
        row_id: row.tolist()
        for chunk in chunks
        for row_id, row in zip(chunk.ids, chunk.rows, strict=True)
    }
    assert rows == {-1: [2.5, 2.5, -1.5, -1.5], 1: [4.25, 4.25, -1.75, -1.75]}
    for table in tables:
        table.add_deltas(np.array([4, 5]), np.zeros((2, 2), "float32"))
    assert model.list_ids("items") == [1, 4]


def test_version_1_export_keeps_initial_rows_of_missing_ids(fixture_copy):
    rows = load_export(export_checkpoint(fixture_copy).path).lookup("seeded", [5])
    assert np.allclose(rows, [[0.013636105, -0.0044457167]], rtol=1e-5, atol=0)


def test_new_files_follow_documented_format(directory, model, tmp_path):
    checkpoint = tmp_path / model.save_checkpoint(directory).name
    document = json.loads((checkpoint / "manifest.json").read_text())
    body = json.dumps(document["body"], separators=(",", ":")).encode()
    assert (document["version"], document["checksum"]) == (1, xxhash.xxh3_64_hexdigest(body))
    ids, values = [], np.zeros(600, "float32")
    for file in (file for part in document["body"]["parts"] for file in part["files"]):
        content = (checkpoint / file["name"]).read_bytes()
        assert xxhash.xxh3_64_hexdigest(content) == file["checksum"]
        tensors = safetensors.numpy.load(content)
        for block_index, block in enumerate(file["blocks"]):
            if block["kind"] == "rows":
                ids += tensors[f"{block_index}.ids"].tolist()
            elif block["table"] == "w":
                values[block["start"] : block["stop"]] = tensors[f"{block_index}.values"]
    assert sorted(ids) == list(range(600))
    assert np.array_equal(values, model.read_dense("w")[0])
