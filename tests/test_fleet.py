import collections
import contextlib
import json
import os
import subprocess
import sys

import numpy as np
import pytest

import psstrategy as ps
from psstrategy import fleet
from psstrategy.checkpoint import export_checkpoint
from psstrategy.fleet import PaddleCloudRoleMaker, Role, UserDefinedRoleMaker
from tests.cluster import Cluster, reserve_address

ENDPOINTS = ["127.0.0.1:36011", "127.0.0.1:36012"]
PADDLE_VARIABLES = {"PADDLE_PSERVERS_IP_PORT_LIST": ",".join(ENDPOINTS), "PADDLE_TRAINERS_NUM": "3"}


@pytest.fixture
def set_environment(monkeypatch):
    def set_variables(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)

    set_variables({"PSSTRATEGY_TOKEN": "test"})
    yield set_variables
    fleet.stop_worker()


def read_dump_records(dump_directory):
    """Return the records of all dump files by name, ordered by step."""
    lines = [line for path in dump_directory.iterdir() for line in path.read_text().splitlines()]
    records_by_name = collections.defaultdict(list)
    for record in sorted(map(json.loads, lines), key=lambda record: record["step"]):
        records_by_name[record["name"]].append(record)
    return records_by_name


def test_init_contacts_no_server_and_can_be_repeated():
    strategy = ps.StrategyFactory.create_geo_strategy(5)
    strategy.set_debug_opt({"dump_param": ["not checked yet"]})
    fleet.init(UserDefinedRoleMaker(1, Role.SERVER, 2, ENDPOINTS))
    assert fleet.distributed_optimizer(ps.optim.SGD(0.1), strategy).strategy is strategy
    assert fleet.is_server() and not fleet.is_first_worker()
    assert (fleet.server_index(), fleet.server_num()) == (1, 2)
    fleet.init(UserDefinedRoleMaker(0, Role.WORKER, 2, ENDPOINTS))
    assert fleet.is_worker() and fleet.is_first_worker()
    assert fleet.server_endpoints(to_string=True) == ",".join(ENDPOINTS)
    config = ps.DistributeTranspilerConfig()
    config.sync_mode = False
    assert fleet.distributed_optimizer(ps.optim.SGD(0.1), config).strategy.mode == "half-async"


def test_invalid_call_order_or_arguments_raise_descriptive_errors():
    instance, sync_strategy = fleet.Fleet(), ps.StrategyFactory.create_sync_strategy()
    with pytest.raises(RuntimeError, match=r"fleet\.init\(\)"):
        instance.is_server()
    with pytest.raises(TypeError, match="RoleMaker"):
        instance.init(Role.WORKER)
    with pytest.raises(ValueError, match="no parameter server"):
        instance.init(is_collective=True)
    instance.init(UserDefinedRoleMaker(0, Role.WORKER, 2, ENDPOINTS))
    for arguments in [(ps.optim.SGD(),), (ps.optim.SGD(), None), ("sgd", sync_strategy)]:
        with pytest.raises(TypeError):
            instance.distributed_optimizer(*arguments)
    with pytest.raises(RuntimeError, match="init_worker"):
        instance.distributed_optimizer(ps.optim.SGD(), sync_strategy).dense("w", [0])
    with pytest.raises(RuntimeError, match="is_server"):
        instance.run_server()
    with pytest.raises(ValueError, match="current_id"):
        UserDefinedRoleMaker(2, Role.SERVER, 5, ENDPOINTS)


def test_role_is_read_from_paddle_or_launcher_variables(set_environment):
    set_environment({"PSSTRATEGY_SERVERS": ENDPOINTS[0], "PSSTRATEGY_RANK": "1"})
    set_environment({"PSSTRATEGY_WORKERS": "4"})
    fleet.init()
    assert (fleet.worker_index(), fleet.worker_num()) == (1, 4)
    set_environment(PADDLE_VARIABLES | {"TRAINING_ROLE": "trainer", "PADDLE_TRAINER_ID": "2"})
    fleet.init()
    assert (fleet.is_worker(), fleet.worker_index(), fleet.worker_num()) == (True, 2, 3)
    set_environment({"TRAINING_ROLE": "PSERVER", "POD_IP": "127.0.0.1", "PADDLE_PORT": "36012"})
    fleet.init()
    assert fleet.is_server() and fleet.server_index() == 1


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({}, "TRAINING_ROLE must be set"),
        ({"TRAINING_ROLE": "HETER_TRAINER"}, "TRAINER or PSERVER"),
        ({"TRAINING_ROLE": "TRAINER"}, "PADDLE_TRAINER_ID must be set"),
        (
            {"TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": "3"},
            "PADDLE_TRAINER_ID must be at most 2",
        ),
        ({"TRAINING_ROLE": "PSERVER", "POD_IP": "127.0.0.1", "PADDLE_PORT": "1"}, "not in"),
    ],
)
def test_partly_set_environment_is_an_error(set_environment, variables, message):
    set_environment(PADDLE_VARIABLES | variables)
    with pytest.raises(ValueError, match=message):
        PaddleCloudRoleMaker()


def test_numpy_steps_are_dumped_over_the_given_number_of_files(set_environment, tmp_path):
    strategy = ps.StrategyFactory.create_sync_strategy()
    strategy.set_debug_opt(
        {
            "dump_param": ["w", "w@GRAD"],
            "dump_fields": ["score", "rows", "rows@GRAD"],
            "dump_fields_path": tmp_path,
            "dump_file_num": 2,
        }
    )
    fleet.init()
    optimizer = fleet.distributed_optimizer(ps.optim.SGD(lr=1), strategy)
    fleet.init_worker()
    w, rows = optimizer.dense("w", [0, 0]), optimizer.sparse("rows", 1, init_std=0)
    for _ in range(3):
        optimizer.step({w: [1, 2], rows: ps.Rows([7, 9], [[1], [3]])}, fields={"score": [4, 5]})
    lines = read_dump_records(tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    assert [line["values"] for line in lines["w"]] == [[0, 0], [-1, -2], [-2, -4]]
    assert lines["w@GRAD"][2] == {"step": 2, "name": "w@GRAD", "values": [1, 2]}
    assert lines["rows"][-1] == {"step": 2, "name": "rows", "sample": 1, "ids": 9, "values": [-6]}
    assert [line["values"] for line in lines["score"] + lines["rows@GRAD"][:1]] == [4, 5] * 3 + [
        [1]
    ]


@pytest.mark.parametrize("variant", ["torch", "torch without a model", "psstrategy"])
def test_pytorch_model_trains_with_a_scheduler_made_before_the_job(set_environment, variant):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(1, 1)
    torch.nn.init.zeros_(model.bias)
    wrapped = (
        ps.optim.SGD(lr=1) if variant == "psstrategy" else torch.optim.SGD(model.parameters(), lr=1)
    )
    with Cluster() as cluster:
        set_environment({"PSSTRATEGY_TOKEN": cluster.connection_config.token})
        fleet.init(UserDefinedRoleMaker(0, Role.WORKER, 1, cluster.addresses))
        strategy = ps.StrategyFactory.create_async_strategy()
        optimizer = fleet.distributed_optimizer(
            wrapped, strategy, None if " " in variant else model
        )
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        with pytest.raises(RuntimeError, match="init_worker"):
            optimizer.step()
        fleet.init_worker()
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.zeros(1)).backward()
            optimizer.step()
            scheduler.step()
        fleet.barrier_worker()
        fleet.stop_worker()
    assert model.bias.item() == -1.75


SCRIPT = """
import sys, psstrategy as ps
from psstrategy import fleet

fleet.init(fleet.PaddleCloudRoleMaker())
optimizer = fleet.distributed_optimizer(ps.optim.SGD(1), ps.StrategyFactory.create_sync_strategy())
if fleet.is_server():
    fleet.init_server(sys.argv[1])
    fleet.run_server()
else:
    fleet.init_worker()
    w = optimizer.dense("w", 0.0)
    for _ in range(20):
        optimizer.step({w: 1.0 if fleet.is_first_worker() else 100.0})
    print(w.pull(), "torch" in sys.modules)
    fleet.stop_worker()
"""


def test_processes_started_with_only_paddle_variables_train_together(tmp_path):
    with contextlib.ExitStack() as stack:
        endpoints = [reserve_address(stack) for _ in range(2)]
        common_environment = os.environ | {
            "XDG_CONFIG_HOME": str(tmp_path),  # The directory of the generated token.
            "PADDLE_PSERVERS_IP_PORT_LIST": ",".join(endpoints),
            "PADDLE_TRAINERS_NUM": "2",
        }
        roles = [{"TRAINING_ROLE": "TRAINER", "PADDLE_TRAINER_ID": rank} for rank in "01"]
        for host, port in (endpoint.split(":") for endpoint in endpoints):
            roles.append({"TRAINING_ROLE": "PSERVER", "POD_IP": host, "PADDLE_PORT": port})
        command, processes = [sys.executable, "-c", SCRIPT, tmp_path / "saved"], []
        for role in roles:
            process = subprocess.Popen(
                command, env=common_environment | role, stdout=subprocess.PIPE, text=True
            )
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        outputs = [process.communicate(timeout=120)[0] for process in processes]
    assert outputs == ["-1010.0 False\n"] * 2 + [""] * 2
    assert [process.returncode for process in processes] == [0] * 4
    exported = ps.load_export(export_checkpoint(tmp_path / "saved").path)
    np.testing.assert_equal(exported.dense["w"], -1010)
