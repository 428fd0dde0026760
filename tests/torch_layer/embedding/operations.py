"""What training code does to an embedding. Each function takes the module, and may return a value.

Writes run under `torch.no_grad()`. The names of the dicts say which tables support them.
"""

import copy
import io
import pickle

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.utils.checkpoint import checkpoint

from tests.torch_layer.embedding.reference import ALL_IDS, DIM, MATRIX, ROW_COUNT, read_matrix

IDS, DISTINCT_IDS = torch.tensor([7, 2, 7]), torch.tensor([8, 1])
QUERIES = MATRIX[:4].cos()


def set_item(index, value):
    return lambda module: module.weight.__setitem__(index, value)


def add_to_row(module):
    module.weight.data[4] += 1


def write_through_a_held_view(module):
    row = module.weight.data[4]
    module.weight[4] = 2
    row.mul_(3)


def save_and_load(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def swap_rows_and_restore(module):
    saved = copy.deepcopy(module.state_dict())
    module.load_state_dict({"weight": MATRIX})
    swapped = read_matrix(module)
    module.load_state_dict(save_and_load(saved))
    return swapped


def swap_weight_and_restore(module):
    saved = module.weight.data.clone()
    module.weight.data.copy_(MATRIX)
    module.weight.data.copy_(saved)


def average_with_a_modified_copy(module):
    other = copy.deepcopy(module)
    other.weight.data[6] = 1
    module.weight.copy_(0.75 * module.weight + 0.25 * other.weight)


WRITES_TO_ANY_TABLE = {
    "row = scalar": set_item(4, 0.5),
    "row = vector": set_item(np.int64(3), MATRIX[0]),
    "rows = matrix": set_item(DISTINCT_IDS, MATRIX[:2]),
    "list = scalar": set_item([3, 6], -1),
    "slice = matrix": set_item(slice(2, 7, 2), MATRIX[:3]),
    "element = scalar": set_item((4, 1), 3),
    "columns of rows = scalar": set_item((DISTINCT_IDS, slice(1, None)), 2),
    "elements = vector": set_item((DISTINCT_IDS, torch.tensor([0, 2])), MATRIX[0, :2]),
    "all = matrix": set_item(slice(None), MATRIX),
    "row.zero_": lambda m: m.weight.data[4].zero_(),
    "row.fill_": lambda m: m.weight[5, :].fill_(2),
    "row.copy_(row)": lambda m: m.weight[5].copy_(m.weight[2]),
    "row.data.mul_": lambda m: m.weight[5].data.mul_(0.5),
    "row[column] = scalar": lambda m: m.weight[5].__setitem__(1, 4),
    "row += scalar": add_to_row,
    "held view": write_through_a_held_view,
    "nn.init on a slice": lambda m: nn.init.constant_(m.weight[1:3], 0.25),
    "view of a slice": lambda m: m.weight[1:4].T[0].clamp_(max=0),
    "out= a row": lambda m: torch.add(MATRIX[0], 1, out=m.weight.data[2]),
    "inplace=True": lambda m: F.relu(m.weight[1:4], inplace=True),
    "write to a gathered copy": lambda m: m.weight[DISTINCT_IDS].zero_(),
    "index_fill_": lambda m: m.weight.index_fill_(0, IDS, 1.5),
    "index_copy_": lambda m: m.weight.index_copy_(0, DISTINCT_IDS, MATRIX[:2]),
    "index_add_": lambda m: m.weight.index_add_(0, IDS, MATRIX[:3], alpha=0.5),
    "copy_": lambda m: m.weight.copy_(MATRIX),
    "data =": lambda m: setattr(m.weight, "data", MATRIX.flip(0)),
    "load a plain state dict": lambda m: m.load_state_dict({"weight": MATRIX * 2}) and None,
    "swap rows": swap_rows_and_restore,
    "swap weight": swap_weight_and_restore,
    "average": average_with_a_modified_copy,
    "wide clamp_": lambda m: m.weight.clamp_(-7, 7),
    "nan_to_num_": lambda m: m.weight.nan_to_num_(),
}

WRITES_TO_BOUNDED_TABLE = {
    "clamp_": lambda m: m.weight.data.clamp_(-0.5, 0.5),
    "relu_": lambda m: m.weight.relu_(),
    "renorm_": lambda m: m.weight.data.renorm_(2, 0, 1),
    "normalize": lambda m: setattr(m.weight, "data", F.normalize(m.weight.data)),
    "div_ by norms": lambda m: m.weight.div_(1 + m.weight.norm(dim=1, keepdim=True)),
    "mul_ by a mask": lambda m: m.weight.mul_(MATRIX > 0),
    "masked_fill_": lambda m: m.weight.masked_fill_(m.weight.abs() < 0.3, 0),
    "mask = scalar": set_item(ALL_IDS % 3 == 1, 1),
    "last row = scalar": set_item(-1, 1),
    "open slice = scalar": set_item(slice(8, None), 1),
    "column = scalar": set_item((slice(None), 0), 1),
    "copy_ of a vector": lambda m: m.weight.copy_(MATRIX[0]),
    "eye_": lambda m: nn.init.eye_(m.weight),
    "flat view": lambda m: m.weight.view(-1)[4:8].zero_(),
    "vector_to_parameters": lambda m: vector_to_parameters(MATRIX.flatten() + 1, m.parameters()),
}

# These change the distribution of the rows that are not stored.
WRITES_TO_BOUNDED_OR_UNWRAPPED_TABLE = {
    "mul_": lambda m: m.weight.data.mul_(0.5),
    "negate and shift": lambda m: m.weight.neg_().add_(1).div_(2),
    "data = expression": lambda m: m.weight.data.sub_(m.weight.data * 0.25, alpha=2),
    "zeros_": lambda m: nn.init.zeros_(m.weight),
    "fill_": lambda m: m.weight.fill_(0.5),
    "foreach": lambda m: torch._foreach_mul_([m.weight, torch.ones(2)], 1.5),
}

READS_OF_ANY_TABLE = {
    "row": lambda m: m.weight[4],
    "element": lambda m: m.weight[4, 1],
    "rows": lambda m: m.weight[IDS],
    "nested list": lambda m: m.weight[torch.tensor([[1, 2], [2, 9]])],
    "slice": lambda m: m.weight[2:9:3] @ QUERIES.T,
    "columns of rows": lambda m: m.weight[IDS, 1:],
    "index_select": lambda m: torch.index_select(m.weight, dim=0, index=IDS),
    "F.embedding": lambda m: F.embedding(IDS, m.weight, padding_idx=2),
    "scale_grad_by_freq": lambda m: F.embedding(IDS, m.weight, scale_grad_by_freq=True),
    "F.embedding_bag": lambda m: F.embedding_bag(IDS[None], m.weight, mode="max"),
    "checkpoint": lambda m: checkpoint(lambda: m(IDS[None]).sin(), use_reentrant=False),
    "reentrant checkpoint": lambda m: checkpoint(
        lambda scale: m(IDS[None]) * scale, torch.ones(1, requires_grad=True), use_reentrant=True
    ),
    "functional_call": lambda m: torch.func.functional_call(
        m, dict(m.named_parameters()), IDS[None]
    ),
    "row.numpy": lambda m: m.weight.detach().cpu()[4].numpy().copy(),
    "row.tolist": lambda m: m.weight[4].tolist(),
    "half": lambda m: m.weight.detach().half()[IDS],
    "clone": lambda m: m.weight.clone().detach()[IDS],
    "arithmetic": lambda m: (1 - m.weight.data * 3 / 2)[ALL_IDS],
    "deepcopy": lambda m: read_matrix(copy.deepcopy(m)),
    "pickle": lambda m: read_matrix(pickle.loads(pickle.dumps(m))),
    "torch.save": lambda m: read_matrix(save_and_load(m, weights_only=False)),
    "saved row": lambda m: save_and_load(m.weight.data[4]),
    "isfinite": lambda m: torch.isfinite(m.weight).all() & ~m.weight.isnan().any(),
    "equal": lambda m: torch.equal(m.weight, copy.deepcopy(m).weight),
    "attributes": lambda m: [
        *(m.weight.dim(), m.weight.ndim, m.weight.shape[1], m.weight.size(-1), m.embedding_dim),
        *(m.weight.element_size(), m.weight.is_leaf, m.weight.is_cuda, m.weight.is_sparse),
    ],
    "new tensors": lambda m: m.weight.new_ones(2) + IDS[:2].to(m.weight).type_as(m.weight),
}

READS_OF_BOUNDED_TABLE = {
    "penalty": lambda m: sum(parameter.pow(2).sum() for parameter in m.parameters()),
    "penalty by operator": lambda m: (m.weight**2).mean() + (m.weight * m.weight).sum(),
    "norm": lambda m: m.weight.norm() + torch.linalg.norm(m.weight, 1) + m.weight.abs().sum(),
    "statistics": lambda m: m.weight.data.std() + m.weight.data.mean() + m.weight.data.max(),
    "sum": lambda m: m.weight.sum(0),
    "matmul": lambda m: QUERIES @ m.weight.T,
    "F.linear": lambda m: F.linear(QUERIES, m.weight),
    "einsum": lambda m: torch.einsum("qd,nd->qn", QUERIES, m.weight),
    "cat": lambda m: torch.cat([m.weight, QUERIES]),
    "sum with a matrix": lambda m: MATRIX + m.weight,
    "copy into a matrix": lambda m: torch.empty(ROW_COUNT, DIM).copy_(m.weight),
    "mse_loss": lambda m: F.mse_loss(m.weight, MATRIX),
    "parameters_to_vector": lambda m: parameters_to_vector(m.parameters()),
    "numpy": lambda m: m.weight.detach().cpu().numpy().copy(),
    "asarray": lambda m: np.asarray(m.weight.data).copy(),
    "tolist": lambda m: m.weight.tolist(),
    "iteration": lambda m: torch.stack(list(m.weight.data)),
    "len": lambda m: len(m.weight),
    "row count": lambda m: [m.weight.shape[0] + 0, int(m.weight.size(0)), m.num_embeddings],
    "last row": lambda m: m.weight[-1],
    "column": lambda m: m.weight[:, 1],
    "mask": lambda m: m.weight[ALL_IDS > 6],
}


def set_gradient_rows(module):
    module.weight.grad[torch.tensor([2, 9])] = 0


def scale_gradient(module):
    module.weight.grad /= 4
    module.weight.grad = module.weight.grad * 3
    module.weight.grad.data = module.weight.grad.data.clone() / 2


GRADIENT_OPERATIONS_ON_ANY_TABLE = {
    "clip_grad_norm_": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.5),
    "foreach clip_grad_norm_": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 1, foreach=True),
    "infinity norm": lambda m: nn.utils.clip_grad_norm_(m.parameters(), 0.5, "inf"),
    "clip_grad_value_": lambda m: nn.utils.clip_grad_value_(m.parameters(), 0.5),
    "foreach clip_grad_value_": lambda m: nn.utils.clip_grad_value_(m.parameters(), 1, True),
    "norms": lambda m: [m.weight.grad.data.norm(2).item(), m.weight.grad.pow(2).sum().item()],
    "extrema": lambda m: [m.weight.grad.abs().max(), m.weight.grad.abs().min()],
    "isfinite": lambda m: torch.isfinite(m.weight.grad).all(),
    "rows": lambda m: m.weight.grad[ALL_IDS],
    "row.zero_": lambda m: m.weight.grad[2].zero_(),
    "rows = 0": set_gradient_rows,
    "row of another id": lambda m: m.weight.grad[8].fill_(1),
    "scale": scale_gradient,
    "sign_": lambda m: m.weight.grad.sign_()[ALL_IDS],
    "zero_grad in place": lambda m: m.zero_grad(set_to_none=False),
}

GRADIENT_OPERATIONS_ON_BOUNDED_TABLE = {
    "mean": lambda m: m.weight.grad.abs().mean(),
    "flatten": lambda m: m.weight.grad.view(-1).clone(),
    "mask": lambda m: m.weight.grad.mul_((ALL_IDS > 1)[:, None])[ALL_IDS],
    "assign a matrix": lambda m: setattr(m.weight, "grad", MATRIX.clone()),
}
