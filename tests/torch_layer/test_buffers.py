"""Buffers keep their dtype and values in training, checkpoints and exports."""

import copy

import numpy as np
import pytest
import safetensors.numpy
import torch
from torch import nn, optim

import psstrategy as ps
from psstrategy.checkpoint import export_checkpoint
from psstrategy.torch import DistributedOptimizer, load_export
from tests.cluster import strategy, train
from tests.torch_layer.models import SmallModel, assert_close, train_step

INCREMENT = 2**55 + 1


class BufferModel(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.register_buffer("count", torch.tensor(0))
        self.register_buffer("seed", torch.randint(2**62, (2,)))
        self.register_buffer("flags", torch.zeros(3, dtype=torch.bool))
        self.register_buffer("precise", torch.zeros(1, dtype=torch.float64))
        self.register_buffer("extrema", torch.tensor([torch.inf, torch.nan], dtype=torch.bfloat16))
        self.register_buffer("phase", torch.ones(2, dtype=torch.complex64))

    def update_buffers(self):
        self.count += INCREMENT
        self.flags[1], self.extrema[0] = True, 3
        self.precise.fill_(1 + 2**-40)
        self.phase = torch.full_like(self.phase, 1j)


def assert_buffers_equal(actual, expected):
    torch.testing.assert_close(
        list(actual.buffers()), list(expected.buffers()), rtol=0, atol=0, equal_nan=True
    )


@pytest.mark.parametrize(
    ("mode", "step_count"), [("sync", 6), ("async", 12), ("half-async", 12), ("geo:2", 12)]
)
def test_buffers_are_exact_after_training_resume_and_export(tmp_path, mode, step_count):
    def script(job, epoch_count):
        model = BufferModel()
        optimizer = DistributedOptimizer(optim.SGD(model.parameters()), model, job)
        for _ in job.batches(6, 1, epochs=epoch_count):
            model.update_buffers()
            optimizer.step()
        return model

    job_strategy = strategy(mode, build={"wire_dtype": "float16"})
    options = {"workers": 2, "checkpoint_dir": str(tmp_path)}
    expected, _ = train(lambda job: script(job, 1), job_strategy, servers=2, **options)
    models = train(lambda job: script(job, 2), job_strategy, **options)
    expected.update_buffers()
    expected.count.fill_(step_count * INCREMENT)
    path = export_checkpoint(tmp_path).path
    for model in (*models, load_export(BufferModel(), path)):
        assert_buffers_equal(model, expected)
    tensors = safetensors.numpy.load_file(path)
    assert [tensors[name].dtype for name in ("count", "flags", "precise")] == ["i8", "?", "f8"]


def test_sync_adds_the_mean_change_of_a_counter_at_each_step():
    def script(job):
        model = BufferModel()
        optimizer = DistributedOptimizer(optim.SGD(model.parameters()), model, job)
        model.count += INCREMENT + 6 * job.rank
        optimizer.step(weight=1 + job.rank)
        return model.count.item(), optimizer.tables["count"].pull().item()

    assert train(script, workers=2) == [(INCREMENT + 4,) * 2] * 2


def test_checkpoint_with_float32_counter_resumes(tmp_path):
    """Format 1 stored integer buffers as float32, and omitted those that it could not."""
    with ps.connect(checkpoint_dir=tmp_path) as job:
        for name, values in {"weight": [[1]], "bias": [1], "count": 5}.items():
            job.dense(name, np.array(values), ps.optim.SGD())
        job.push({})
    with ps.connect(checkpoint_dir=tmp_path) as job:
        model = nn.Linear(1, 1)
        model.register_buffer("count", torch.tensor(0))
        model.register_buffer("mask", torch.tensor(-torch.inf))
        optimizer = DistributedOptimizer(optim.SGD(model.parameters()), model, job)
        model.count += 1
        optimizer.step()
        assert optimizer.tables["count"].pull() == 6
        model.count += INCREMENT
        with pytest.raises(ValueError, match=r"'count'.*--init-from"):
            optimizer.step()


@pytest.mark.parametrize("only_buffers", [False, True])
def test_barrier_keeps_a_loaded_state(only_buffers):
    def script(job):
        model = SmallModel(nn.BatchNorm1d(4))
        optimizer = DistributedOptimizer(optim.SGD(model.parameters(), lr=0.1), model, job)
        layers = nn.Sequential(model.hidden, model.middle)
        best_state = copy.deepcopy(layers.state_dict())
        for batch in job.batches(48, 8):
            train_step(model, optimizer, batch)
        if only_buffers:
            best_state |= {
                name: tensor.detach().clone() for name, tensor in layers.named_parameters()
            }
        layers.load_state_dict(best_state)
        job.barrier()
        assert_close(layers.state_dict(), best_state, 0)
        optimizer.pull()
        return model.middle.num_batches_tracked

    assert train(script, workers=2) == [3, 3]
