"""Reductions of a table whose initial rows are constant, such as a gradient."""

from typing import Any

import numpy as np
import torch

from psstrategy.torch.embedding.dispatch import Call
from psstrategy.torch.embedding.table_tensor import TableTensor, implements

# The result of the first kind depends on the number of initial rows, unless they are zero.
_ADDITIVE_NAMES = ("sum", "norm", "linalg_norm", "linalg_vector_norm", "count_nonzero")
_IDEMPOTENT_NAMES = ("any", "all", "max", "min", "amax", "amin")


@implements(*_ADDITIVE_NAMES, *_IDEMPOTENT_NAMES)
def _reduce_to_scalar(call: Call) -> Any:
    tensor = call.args[0]
    if not isinstance(tensor, TableTensor) or len(call.list_tensors()) > 1:
        return NotImplemented
    table, initial_rows = tensor.table, tensor.table.initial_rows
    if tensor.is_differentiated or not initial_rows.is_constant:
        return NotImplemented
    if call.name in _ADDITIVE_NAMES and abs(initial_rows.offset) > 0:
        return NotImplemented
    values = table.take_snapshot().values
    if len(values) != table.num_embeddings:
        values = np.concatenate([values, initial_rows.generate_rows(np.zeros(1, np.int64))])
    result = call.function(tensor.convert_rows(values), *call.args[1:], **call.kwargs)
    return result if isinstance(result, torch.Tensor) and not result.dim() else NotImplemented
