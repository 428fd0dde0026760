"""The time between a step and the next forward pass counts as data loading."""

import copy
import pickle

import torch
from torch import nn, optim

from psstrategy.torch import DistributedOptimizer


def test_forward_pass_ends_the_data_phase_and_copies_do_not(job, monkeypatch):
    model, inputs, phases = nn.Linear(1, 1), torch.ones(1), []
    optimizer = DistributedOptimizer(optim.SGD(model.parameters()), model, job)
    monkeypatch.setattr(job, "begin_phase", phases.append)
    for _ in job.batches(2, 1):
        (model(inputs) + model(inputs)).backward()
        optimizer.step()
        for model_copy in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
            model_copy(inputs)
    assert phases == ["data", "compute", "data"]
    assert not model._forward_pre_hooks
