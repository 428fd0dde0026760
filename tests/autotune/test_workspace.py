import contextlib
import json
import os
from pathlib import Path

import pytest

from psstrategy.autotune import workspace_plan
from psstrategy.autotune.workspace import TrialWorkspace
from psstrategy.cli import main
from psstrategy.launch import JobSpec

WRITING_SCRIPT = """
import shutil, subprocess, sys
from pathlib import Path
import numpy as np
import psstrategy as ps

assert Path("data/train.txt").read_text() == Path("../inputs/labels.txt").read_text() == "original"
assert Path("model.txt").read_text() == "original", "a previous trial's output is visible"
with ps.connect() as job:
    weights = job.dense("weights", np.ones(1, "float32"), ps.optim.SGD(lr=0.01))
    for batch in job.batches(100, 10):
        job.push({weights: weights.pull()}, loss=weights.pull().item() ** 2)
for path in ("model.txt", "new.txt", sys.argv[2], Path(__file__).with_name("notes.txt")):
    subprocess.run(["sh", "-c", 'echo trial > "$0"', path], check=True)
shutil.rmtree("data")
"""


def create_files(*paths):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("original")


def read_files(directory):
    return {
        path: path.read_bytes()
        for path in directory.rglob("*")
        if path.is_file() and not any(part.startswith("autotuning_") for part in path.parts)
    }


def open_workspace(*script_args, shared_paths=(), results="autotuning_results", **spec_options):
    Path(results).mkdir(exist_ok=True)
    spec = JobSpec("train.py", script_args, **spec_options)
    return contextlib.closing(TrialWorkspace(spec, Path(results), shared_paths))


@pytest.fixture(autouse=True)
def project_directory(temporary_working_directory, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def test_real_trials_read_their_inputs_and_change_no_file_of_the_user(tmp_path):
    create_files("model.txt", "data/train.txt", "../inputs/labels.txt", "../output/model.txt")
    create_files("../source/notes.txt")
    Path("../source/train.py").write_text(WRITING_SCRIPT)
    config = {"batch_size": [5], "autotuning": {"tuner_type": "gridsearch"}}
    Path("config.json").write_text(json.dumps(config))
    initial_files = read_files(tmp_path)
    command = ["run", "--autotuning", "tune", "--config", "config.json", "../source/train.py"]
    assert main([*command, "--output", str(tmp_path / "output" / "model.txt")]) == 0
    assert read_files(tmp_path) == initial_files
    assert Path.cwd() == tmp_path / "project"
    metrics_paths = list(Path("autotuning_results").glob("trial-*/metrics.json"))
    assert len(metrics_paths) >= 2
    assert "failed" not in [json.loads(path.read_text())["state"] for path in metrics_paths]
    assert not Path("autotuning_results/.workspace").exists()


@pytest.mark.parametrize("results", ["autotuning_results", ".", "../autotuning_results"])
def test_changes_are_undone_before_the_next_trial(results):
    create_files("rewritten", "deleted", "directory/file", "unchanged")
    with open_workspace(results=results) as workspace:
        with workspace.enter_directory():
            initial_files, copy_status = read_files(Path()), Path("unchanged").stat()
            Path("rewritten").write_text("ORIGINAL")
            Path("deleted").unlink()
            Path("directory").rename("renamed")
            Path("directory").symlink_to("renamed")
        with workspace.enter_directory():
            assert read_files(Path()) == initial_files
            assert not Path("directory").is_symlink()
            assert Path("unchanged").stat().st_ctime_ns == copy_status.st_ctime_ns
    assert read_files(Path()) == initial_files


def test_writes_through_symbolic_links_reach_only_the_copy(tmp_path):
    create_files("runs/model", "../scratch/model")
    Path("latest").symlink_to(Path("runs/model").absolute())
    Path("scratch").symlink_to("../scratch")
    Path("dangling").symlink_to("../missing")
    Path("loop").symlink_to("loop")
    initial_files = read_files(tmp_path)
    with open_workspace() as workspace, workspace.enter_directory():
        for path in ("latest", "scratch/model", "dangling"):
            Path(path).write_text("trial")
        assert Path("runs/model").read_text() == "trial"
    assert read_files(tmp_path) == initial_files


@pytest.mark.parametrize(
    "template",
    [
        "{root}/output/model",
        "{root}/output/new",
        "{root}/project/model",
        "--output={root}/output/model",
        "../output/model",
        "output=~/output/model",
    ],
)
def test_path_in_an_argument_is_redirected_to_its_copy(tmp_path, monkeypatch, template):
    monkeypatch.setenv("HOME", str(tmp_path))
    create_files("model", "../output/model", "../output/sibling")
    argument, initial_files = template.format(root=tmp_path), read_files(tmp_path)
    with open_workspace(argument) as workspace, workspace.enter_directory():
        path = Path(workspace.redirect_argument(argument).rpartition("=")[2])
        path.write_text("trial")
        assert (path.parent.parent / "output" / "sibling").read_text() == "original"
    assert read_files(tmp_path) == initial_files


def test_directory_argument_keeps_its_trailing_slash():
    create_files("../output/model")
    with open_workspace("../output/") as workspace:
        assert workspace.redirect_argument("../output/").endswith("/output/")


@pytest.mark.parametrize(
    "argument",
    ["0.1", "/", "/no-such/directory", "s3://bucket/key", "/dev/stdout", "/" + "a" * 999],
)
def test_other_arguments_are_unchanged(argument):
    with open_workspace(argument) as workspace:
        assert workspace.redirect_argument(argument) == argument


def test_arguments_are_unchanged_on_ray(tmp_path):
    with open_workspace(str(tmp_path), ray="auto") as workspace:
        assert workspace.redirect_argument(str(tmp_path)) == str(tmp_path)


def test_shared_paths_tool_directories_and_special_files_are_linked():
    create_files("data/train", "../external/train", ".git/HEAD", "env/pyvenv.cfg", "pyvenv.cfg")
    Path("linked").symlink_to("../external")
    os.mkfifo("pipe")
    names = ["data", "linked", ".git", "env", "pipe"]
    originals = [Path(name).resolve() for name in names]
    with open_workspace(shared_paths=["data/", "linked"]) as workspace, workspace.enter_directory():
        assert [Path(name).resolve() for name in names] == originals
        assert not Path("pyvenv.cfg").samefile(originals[0].with_name("pyvenv.cfg"))


def test_sharing_the_working_directory_runs_trials_in_it(tmp_path):
    with open_workspace(shared_paths=["."]) as workspace, workspace.enter_directory():
        assert Path.cwd() == tmp_path / "project"


@pytest.mark.parametrize(("limit_name", "limit"), [("MAX_COPY_BYTES", 30), ("MAX_PATH_COUNT", 6)])
def test_oversized_copy_is_rejected_with_its_largest_part(monkeypatch, limit_name, limit):
    create_files("train.py", *(f"data/day/{index}" for index in range(5)))
    monkeypatch.setattr(workspace_plan, limit_name, limit)
    with (
        open_workspace() as workspace,
        pytest.raises(ValueError, match=r"largest part is \S+/project/data: .*shared_paths"),
        workspace.enter_directory(),
    ):
        pass
    with open_workspace(shared_paths=["data"]) as workspace, workspace.enter_directory():
        assert Path("data/day/0").read_text() == "original"
