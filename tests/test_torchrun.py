import contextlib
import importlib.util
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import psstrategy as ps
from tests.cluster import reserve_address
from tests.support import ledger_job
from tests.support.namespace_hosts import find_unmet_requirement, start_namespace_cluster
from tests.support.polling import wait_until

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")

TORCHRUN_COMMAND = [sys.executable, "-m", "torch.distributed.run"]
FAILING_SCRIPT = """
import json, os, sys
import psstrategy as ps

with ps.connect(checkpoint_dir="saved", init_from="source") as job:
    assert job.dense("weight", [0], ps.optim.SGD()).pull() == 7
    # Each push changes a row by exactly 1, for any scale of its gradient.
    rows = job.sparse("rows", 1, ps.optim.Adam(lr=1, betas=(0, 0), eps=1e-30), init_std=0)
    is_first_attempt, first_step = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0", job.step
    for batch in job.batches(10_000, 5):
        if is_first_attempt and job.rank == 0 and job.step == 20:
            os.kill(os.getpid(), 9)
        job.push({rows: ps.Rows(batch, [[-1.0]] * len(batch))})
    counts = sorted(set(rows.pull(range(10_000)).ravel().round(3).tolist()))
    sys.stdout.write(json.dumps([job.rank, job.num_workers, first_step >= 20, counts]) + "\\n")
"""


def test_restart_resumes_from_the_step_at_which_a_worker_was_killed(tmp_path):
    (tmp_path / "train.py").write_text(FAILING_SCRIPT)
    with ps.connect(checkpoint_dir=tmp_path / "source") as job:
        job.dense("weight", [7], ps.optim.SGD())
    with contextlib.ExitStack() as stack:
        port = reserve_address(stack).rpartition(":")[2]
    options = ["--nproc-per-node=2", "--max-restarts=1", f"--master-port={port}"]
    command = [*TORCHRUN_COMMAND, *options, "--local-addr=127.0.0.1", "train.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=150)
    assert result.returncode == 0, result.stderr
    summaries = sorted(map(json.loads, result.stdout.splitlines()))
    assert summaries == [[rank, 2, True, [1]] for rank in range(2)]


def test_nodes_train_one_model_and_leave_no_process(tmp_path, monkeypatch):
    if reason := find_unmet_requirement():
        pytest.skip(reason)
    monkeypatch.setenv("PSSTRATEGY_STRATEGY", "async")
    with start_namespace_cluster(tmp_path, host_count=1) as cluster:
        hosts = [cluster.launcher_host, *cluster.hosts]
        processes = [
            host.start_process(
                *(*TORCHRUN_COMMAND, "--nnodes=2", f"--node-rank={index}"),
                f"--master-addr={('node-0', hosts[0].ipv4_address)[index]}",
                ledger_job.__file__,
                stdout=subprocess.PIPE,
            )
            for index, host in enumerate(hosts)
        ]
        results = [json.loads(process.communicate(timeout=150)[0]) for process in processes]
        assert [process.returncode for process in processes] == [0, 0]
        assert [(result["rank"], result["ledger"]) for result in results] == [
            (rank, [[1, 600]]) for rank in range(2)
        ]
        assert not any("psstrategy" in line for line in hosts[0].list_command_lines())


def test_rendezvous_ignores_stale_keys_and_stores_no_secret(monkeypatch):
    import torch.distributed

    from psstrategy.torchrun.rendezvous import TorchrunRendezvous

    store = torch.distributed.HashStore()
    monkeypatch.setenv("MASTER_ADDR", "node-0")

    def create_rendezvous(rank, timeout_seconds=30):
        monkeypatch.setattr(
            torch.distributed, "rendezvous", lambda *_, **__: iter([(store, rank, 2)])
        )
        return TorchrunRendezvous(timeout_seconds)

    with pytest.raises(ps.JobTimeoutError, match="for worker 1: under torchrun, every rank"):
        create_rendezvous(0, timeout_seconds=0).send_document(dict)
    with ThreadPoolExecutor() as pool:
        received = pool.submit(create_rendezvous(1).receive_document)
        wait_until(lambda: store.num_keys() == 2)  # It has answered the stale offer.
        create_rendezvous(0).send_document(lambda _: {"token": "secret"})
        assert received.result() == {"token": "secret"}
    assert not any(b"secret" in store.get(key) for key in store.list_keys())


def test_torchrun_gives_the_rank_in_a_job_with_its_own_servers(monkeypatch):
    from psstrategy.worker import WorkerConfig

    variables = {"PSSTRATEGY_SERVERS": "127.0.0.1:1", "PSSTRATEGY_TOKEN": "token"}
    torchrun_variables = {"TORCHELASTIC_RUN_ID": "none", "RANK": "2", "WORLD_SIZE": "3"}
    monkeypatch.setattr(os, "environ", variables | torchrun_variables)
    config = WorkerConfig.from_env()
    assert (config.server_addresses, config.rank, config.worker_count) == (["127.0.0.1:1"], 2, 3)
