"""A fixture in format version 2. Never regenerate it: it represents users' existing checkpoints.

`uniform` is uniform in [2, 3], and stores [7, 8] for id 1. `truncated` is a truncated normal with
its own stream key.
"""

import json
import shutil
from pathlib import Path

import numpy as np

from psstrategy.checkpoint import CheckpointDirectory, export_checkpoint, load_export
from tests.checkpoint.sharded_model import ShardedModel

FIXTURE_DIRECTORY = Path(__file__).with_name("version-2")


def test_version_2_keeps_initializers_through_a_restore_a_save_and_an_export(tmp_path):
    fixture_copy = shutil.copytree(FIXTURE_DIRECTORY, tmp_path / "copy")
    model = ShardedModel.from_checkpoint(CheckpointDirectory(fixture_copy))
    name = model.save_checkpoint(CheckpointDirectory(tmp_path / "new")).name
    assert json.loads((tmp_path / "new" / name / "manifest.json").read_text())["version"] == 2
    export = load_export(export_checkpoint(tmp_path / "new").path)
    expected_rows = [[7, 8], [2.8840177059173584, 2.1328840255737305]]
    assert export.lookup("uniform", [1, 5]).tolist() == expected_rows
    assert export.lookup("truncated", [5]).tolist() == [[0.2124490737915039, 1.5052566528320312]]


def test_version_2_keeps_the_pending_decay():
    """Each table starts at 8, and has had one update of id 0, then of id 1, then of id 2."""
    directory = CheckpointDirectory(FIXTURE_DIRECTORY.with_name("version-2-decay"))
    model = ShardedModel.from_checkpoint(directory)
    np.testing.assert_allclose(model.read_rows("uniform", range(4))[:, 0], [0.875, 0.75, 0.5, 1])
    expected = [7.836103, 7.794998, 7.754357, 7.763564]
    np.testing.assert_allclose(model.read_rows("adaptive", range(4))[:, 0], expected, rtol=1e-6)
