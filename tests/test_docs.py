"""The docs' code examples run, their links resolve, and their command-line options exist."""

import contextlib
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import psstrategy as ps
import psstrategy.checkpoint
from psstrategy.cli import COMMANDS, main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("[bs]*/README.md")]
PROGRAMS = {
    page.name: programs
    for page in PAGES
    if (programs := re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
}
# Per page: the setup code, and an expression that must be true after its programs.
DATA = "x, y, ids = np.ones((64, 16), 'f4'), np.ones((64, 1), 'f4'), np.arange(64)\n"
JOB = "job = stack.enter_context(ps.connect())\n"
RUNS = (
    "for name in ('first', 'sync', 'async'):\n"
    "    ps.launch.run_job(ps.launch.JobSpec('train.py', run_dir=f'runs/{name}'), quiet=True)\n"
)
EXPORT = """
with ps.connect(checkpoint_dir="checkpoints") as saved:
    {}
    saved.push({{}})
ps.checkpoint.export_checkpoint("checkpoints")
"""
NUMPY_TABLES = (
    "saved.dense('w', x[0], ps.optim.SGD()); saved.push({saved.sparse('bias', 1, SGD): R})"
)
SETUP_AND_POSTCONDITION = {
    "README.md": ("", "job.step == 80"),
    "adaptive-batching.md": (DATA + JOB, "len(batch)"),
    "advice.md": (RUNS, "model.throughput(8, 2) > 0"),
    "autotuning.md": ("", "Path('autotuning_results/summary.txt').exists()"),
    "checkpoint-format.md": (
        DATA
        + "import torch; SGD, R = ps.optim.SGD(), ps.Rows(ids, y)\n"
        + EXPORT.format(NUMPY_TABLES)
        + "ids = torch.from_numpy(ids)",
        "np.allclose(prediction, 16 + rows[:, 0].numpy())",
    ),
    "collectives.md": ("", "row_count == 200 and Path(path).is_dir()"),
    "data.md": (
        "import pyarrow; from tests.data.support import write_parquet\n"
        "for path in 'clicks/day=1/0.parquet', 'validation/0.parquet':\n"
        "    write_parquet(Path(path), range(99), user=[*'abc'] * 33, clicked=[1, 0, 0] * 33)",
        "row_count == 99 and squared_error < 5",
    ),
    "goodput.md": ("", "0.1 < model.predict(4, 16, 128) < 0.3"),
    "ids.md": (
        JOB + "import torch; import pyarrow; frame = pd.DataFrame({'a': ['x'], 'b': [1]})\n"
        "bag = ps.torch.EmbeddingBag(4); ps.torch.DistributedOptimizer(ps.optim.SGD(), bag, job)",
        "(ids.shape, offsets.tolist(), pooled.shape) == ((1, 2), [0, 2, 2], (3, 4))",
    ),
    "loops.md": (
        DATA + JOB + "import torch; from torch.utils.data import DataLoader\n"
        "from torchdata.stateful_dataloader import StatefulDataLoader\n"
        "dataset = torch.utils.data.TensorDataset(torch.from_numpy(x), torch.from_numpy(y))\n"
        "model = torch.nn.Linear(16, 1)\n"
        "compute_loss = lambda batch: model(dataset[batch][0]).sum()\n"
        "optimizer = ps.torch.DistributedOptimizer(ps.optim.SGD(), model, job)\n"
        "train_step, should_stop = lambda *_: optimizer.step(), lambda: job.step == 2\n"
        "create_shard = lambda rank, worker_count: dataset",
        "job.step == 2 + 3 + 1 + 3",
    ),
    "optimizers.md": ("import torch", "job.step == scheduler.last_epoch == 4"),
    "lightning.md": (
        "import lightning; stack.callback(lambda: trainer.strategy.close())",
        "trainer.global_step == 20",
    ),
    "paddle.md": (
        DATA + "import torch; x, y = torch.from_numpy(x), torch.from_numpy(y)\n"
        "model, criterion = torch.nn.Linear(16, 1), torch.nn.MSELoss()\n"
        "w_gradient, row_gradients, scores = np.ones(16), np.ones((64, 8)), np.ones(64)\n"
        "stack.callback(ps.fleet.stop_worker)",
        "len(rows) == 64",
    ),
    "pytorch.md": (
        "import torch; from deepfm import DeepFM\n"
        + EXPORT.format("ps.torch.DistributedOptimizer(ps.optim.SGD(), DeepFM(16), saved)"),
        "model(torch.ones(2, 16, dtype=int)).shape == (2,)",
    ),
    "rows.md": (JOB, "row_count == 999"),
    "running.md": ("", "outcome.state == 'finished'"),
    "runs.md": (RUNS + JOB + "auc = loss = 0.5", "verdict"),
    "serving.md": (
        "import torch\n"
        "from tests.torch_layer.test_scoring import ClickModel, SCORING_IDS, Trainer\n"
        "trainer = Trainer(stack.enter_context(ps.connect(checkpoint_dir='clicks')))\n"
        "trainer.train_and_save(); trained_model, ids = trainer.model, SCORING_IDS",
        "torch.allclose(scores, program.module()(ids))",
    ),
    "strategies.md": ("", "Path('job.toml').exists()"),
    "tables.md": (JOB, "len(rows) == 2"),
    "training.md": ("", "job.step == 80"),
}


@pytest.mark.parametrize("page", PROGRAMS)
def test_every_program_of_a_page_runs(page, tmp_path, monkeypatch):
    setup_code, postcondition = SETUP_AND_POSTCONDITION[page]
    for module_name in re.findall(r"import (torch|pyarrow|lightning)", setup_code):
        pytest.importorskip(module_name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    Path("train.py").write_text(PROGRAMS["README.md"][0])
    with contextlib.ExitStack() as stack:
        names = {"np": np, "pd": pd, "ps": ps, "psstrategy": ps, "Path": Path, "stack": stack}
        for program in (setup_code, *PROGRAMS[page]):
            exec(program, names)
        assert eval(postcondition, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve_to_files_and_headings(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_the_docs_commands_name_only_options_that_exist(capsys):
    lines = re.findall(r"psstrategy (\w+) ([^`#\n]*)", "".join(page.read_text() for page in PAGES))
    for command, arguments in lines:
        options = re.findall(r"--[\w-]+", arguments.partition(".py")[0])
        if command in COMMANDS and options:
            subcommands = arguments.split()[:1] if command == "checkpoint" else []
            with pytest.raises(SystemExit):
                main([command, *subcommands, "--help"])
            text = capsys.readouterr().out
            assert [option for option in options if option not in text] == [], arguments
