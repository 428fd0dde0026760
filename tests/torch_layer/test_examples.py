import argparse
import re
import runpy
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import psstrategy as ps
from psstrategy.worker import WorkerConfig
from tests.cluster import MODES, Cluster, strategy
from tests.examples.test_examples import clicks

ROOT = Path(__file__).parents[2]


@pytest.fixture
def load_example(monkeypatch):
    def load_main(name):
        monkeypatch.setattr(sys, "argv", [name])
        return runpy.run_path(str(ROOT / "examples" / name))["main"]

    monkeypatch.setitem(sys.modules, "clicks", clicks)
    return load_main


def parse_printed_auc(capsys):
    return float(re.search(r"test AUC (\S+)", capsys.readouterr().out)[1])


@pytest.fixture(scope="module")
def census(shared_data):
    """Loaded once, since loading takes longer than training."""
    train, test = (shared_data / "adult" / f"adult_{part}.csv.gz" for part in ("train", "test"))
    return clicks.load_datasets(argparse.Namespace(data=train, test=test, label="label"))


@pytest.mark.parametrize("mode", MODES)
def test_deepfm_learns_the_census_data(mode, load_example, census, monkeypatch, capsys):
    main = load_example("deepfm.py")
    monkeypatch.setattr(clicks, "load_datasets", lambda _: census)
    thread_state, connect = threading.local(), ps.connect
    monkeypatch.setattr(
        ps, "connect", lambda: connect(strategy(mode), worker_config=thread_state.worker_config)
    )

    def run_worker(rank):
        thread_state.worker_config = WorkerConfig(
            cluster.addresses, rank, 2, cluster.connection_config
        )
        main()

    with Cluster(2, 2) as cluster, ThreadPoolExecutor(2) as pool:
        list(pool.map(run_worker, range(2)))
    assert parse_printed_auc(capsys) >= 0.915


def test_fleet_example_learns_in_single_process(load_example, capsys):
    load_example("fleet_ctr.py")()
    assert parse_printed_auc(capsys) > 0.75


def test_first_example_of_pytorch_guide_trains():
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "pytorch.md").read_text(), re.S)[1]
    pytest.importorskip("torch").manual_seed(0)
    exec(code, namespace := {})
    assert namespace["loss"] < 0.1
