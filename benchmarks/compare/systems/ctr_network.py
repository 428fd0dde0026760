"""The ctr network's forward and backward pass in PyTorch, with no module overhead."""

import numpy as np
import torch


def compute_gradients(tensors: list[np.ndarray], labels: np.ndarray) -> tuple[torch.Tensor, ...]:
    """Return the gradient for each of `tensors`: the rows, then the four network parameters."""
    leaves = [torch.from_numpy(tensor).requires_grad_() for tensor in tensors]
    rows, weight, bias, output_weight, output_bias = leaves
    hidden = torch.addmm(bias, rows.view(len(labels), -1), weight).relu()
    logits = torch.addmm(output_bias, hidden, output_weight).view(-1)
    loss = torch.nn.functional.binary_cross_entropy_with_logits(logits, torch.from_numpy(labels))
    return torch.autograd.grad(loss, leaves)
