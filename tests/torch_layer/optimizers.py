"""Optimizers that run on the workers, and a reference process for their results."""

from functools import partial

import numpy as np
import torch
from torch import optim

import psstrategy as ps
from tests.torch_layer.models import SmallModel, compute_loss, make_reference_model

ROW_RATE = 0.05


class StatefulOptimizer(optim.Optimizer):
    """Has state in its groups and attributes, of several dtypes, and state that grows."""

    def __init__(self, parameters, lr=0.05):
        super().__init__(parameters, {"lr": lr})
        self.step_count, self.norms, self.callbacks = 0, {}, [print]

    @torch.no_grad()
    def step(self, closure=None):
        self.step_count += 1
        for group in self.param_groups:
            group["decay"] = group.get("decay", 1.0) * 0.95
            for parameter in (tensor for tensor in group["params"] if tensor.grad is not None):
                state = self.state[parameter]
                state["count"] = state.get("count", torch.tensor(2**40)) + 1
                state["history"] = [*state.get("history", []), parameter.grad.double().repeat(1, 1)]
                state["padding"] = torch.full((100 * self.step_count,), -torch.inf)
                self.norms[parameter] = self.norms.get(parameter, 0) + parameter.grad.norm()
                rate = group["lr"] * group["decay"] / (1 + self.step_count % 3 + state["count"] % 2)
                mean = torch.stack(state["history"]).mean(0).view_as(parameter)
                parameter.data -= (rate * mean / (1 + self.norms[parameter])).float()


def split_by_dimension(parameters):
    parameters = list(parameters)
    return [
        optim.Muon([tensor for tensor in parameters if tensor.dim() == 2], lr=0.02),
        optim.AdamW([tensor for tensor in parameters if tensor.dim() == 1], lr=0.02),
    ]


def split_by_layer(parameters):
    parameters = list(parameters)
    return [optim.NAdam(parameters[:1]), optim.Adam(parameters[1:3]), optim.NAdam(parameters[3:])]


LOCAL_OPTIMIZERS = {
    "rmsprop": partial(optim.RMSprop, lr=0.01, momentum=0.5, centered=True),
    "nadam": partial(optim.NAdam, lr=0.02, weight_decay=0.1),
    "adafactor": partial(optim.Adafactor, lr=0.05),
    "subclass": partial(type("CustomAdam", (optim.Adam,), {}), lr=0.02),
    "stateful": StatefulOptimizer,
    "list": split_by_layer,
} | ({"muon": split_by_dimension} if hasattr(optim, "Muon") else {})


def create_model():
    return SmallModel(optimizer=ps.optim.SGD(lr=ROW_RATE))


def list_dense_parameters(model):
    return [*model.hidden.parameters(), *model.out.parameters()]


def train_reference(reference, make_optimizers, rounds_per_worker, max_grad_norm=None):
    """Take one step on the union of each round's batches."""
    optimizers = make_optimizers(list_dense_parameters(reference))
    optimizers = optimizers if isinstance(optimizers, list) else [optimizers]
    optimizers.append(optim.SGD(reference.rows.parameters(), lr=ROW_RATE))
    for step in sorted({step for rounds in rounds_per_worker for step in rounds}):
        batch = np.concatenate([rounds[step] for rounds in rounds_per_worker if step in rounds])
        reference.zero_grad()
        compute_loss(reference, batch).backward()
        if max_grad_norm:
            torch.nn.utils.clip_grad_norm_(reference.parameters(), max_grad_norm)
        for optimizer in optimizers:
            optimizer.step()
    return reference


def create_reference(model, job):
    """Call on every worker, before training."""
    reference = make_reference_model(model)
    job.barrier()
    return reference
