import pytest
import torch
from torch import nn, optim

import psstrategy as ps
from psstrategy.torch import DistributedOptimizer
from tests.test_fleet import read_dump_records
from tests.torch_layer.models import (
    IDS,
    SmallModel,
    assert_close,
    get_rows,
    make_reference_model,
    train_step,
)


def connect_with_dumps(output_directory, **options):
    strategy = ps.StrategyFactory.create_sync_strategy()
    strategy.set_debug_opt({"dump_fields_path": output_directory, **options})
    return ps.connect(strategy)


def test_parameters_outputs_and_their_gradients_are_written(tmp_path):
    parameters = ["out.weight", "out.weight@GRAD", "rows.weight", "rows.weight@GRAD"]
    fields = ["hidden", "hidden@GRAD", "output", "loss"]
    with connect_with_dumps(tmp_path, dump_param=parameters, dump_fields=fields) as job:
        model = SmallModel(nn.ReLU(inplace=True))
        optimizer = DistributedOptimizer(optim.SGD(model.parameters(), lr=1), model, job)
        reference = make_reference_model(model)
        with torch.no_grad():
            model(IDS)
        (loss := model(IDS[:4]).sum()).backward()
        optimizer.step(loss)
    (hidden := reference.hidden(reference.rows(IDS[:4]).flatten(1))).retain_grad()
    (output := reference.out(hidden.relu())[:, 0]).sum().backward()
    lines = read_dump_records(tmp_path)
    ids = lines["rows.weight"][0]["ids"]
    assert sorted(ids) == IDS[:4].unique().tolist()
    assert [line["sample"] for line in lines["hidden@GRAD"]] == [0, 1, 2, 3]
    for name, expected in {
        "out.weight": reference.out.weight[None],
        "out.weight@GRAD": reference.out.weight.grad[None],
        "rows.weight": get_rows(reference.rows)[None, ids],
        "rows.weight@GRAD": reference.rows.weight.grad[None, ids],
        "hidden": hidden,
        "hidden@GRAD": hidden.grad,
        "output": output,
        "loss": loss[None],
    }.items():
        assert_close(torch.tensor([line["values"] for line in lines[name]]), expected)


def test_unknown_name_is_rejected_at_first_step(tmp_path):
    with connect_with_dumps(tmp_path, dump_param=["out.wieght"]) as job:
        model = SmallModel()
        optimizer = DistributedOptimizer(optim.SGD(model.parameters()), model, job)
        with pytest.raises(ValueError, match=r"'out\.wieght'.*are 'out\.weight'"):
            train_step(model, optimizer)
