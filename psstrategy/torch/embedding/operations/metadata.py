"""Attributes, aliases and conversions, which read no rows."""

from typing import Any

import torch

from psstrategy.torch.embedding.dispatch import Call
from psstrategy.torch.embedding.shape import TableShape, UndefinedRowCount
from psstrategy.torch.embedding.table_state import TableRole, TableState
from psstrategy.torch.embedding.table_tensor import TableTensor, implements
from psstrategy.torch.embedding.unsupported import make_row_count_error
from psstrategy.torch.embedding.weight import TableWeight


@implements(
    *("requires_grad", "is_leaf", "grad_fn", "output_nr"),
    *("retain_grad", "retains_grad", "is_inference", "_base", "_is_view", "_backward_hooks"),
    *("_backward_hooks=", "_post_accumulate_grad_hooks", "__dir__", "__hash__", "grad_dtype"),
)
def _run_on_autograd_state(call: Call) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return call.run()


@implements("requires_grad_", "requires_grad=")
def _set_requires_grad(call: Call) -> Any:
    tensor, requires_grad = (*call.args, call.kwargs.get("requires_grad", True))[:2]
    is_alias = tensor.table.role is TableRole.WEIGHT and not isinstance(tensor, TableWeight)
    if is_alias and requires_grad:
        raise RuntimeError(
            "an alias of an Embedding's weight cannot require grad or be a new Parameter: tie "
            "weights with `second.weight = first.weight`, or transform the Embedding's output"
        )
    return _run_on_autograd_state(call)


@implements(
    *("dtype", "device", "layout", "get_device", "element_size", "itemsize", "dim", "ndim"),
    *("is_cpu", "is_cuda", "is_meta", "is_mps", "is_xpu", "is_xla", "is_ipu", "is_mtia"),
    *("is_sparse", "is_sparse_csr", "is_mkldnn", "is_quantized", "is_nested", "is_contiguous"),
    *("is_floating_point", "is_complex", "is_signed", "is_conj", "is_neg", "is_shared"),
    *("is_pinned", "names", "has_names", "stride", "storage_offset", "result_type"),
    *("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
)
def _run_on_prototypes(call: Call) -> Any:
    return call.map_tensors(lambda tensor: getattr(tensor, "prototype", tensor)).run()


@implements("_version")
def _get_version(call: Call) -> int:
    return call.args[0].table.version


@implements("shape", "size")
def _get_shape(call: Call) -> Any:
    table: TableState = call.args[0].table
    dimension = call.args[1] if len(call.args) > 1 else call.kwargs.get("dim")
    if dimension is not None:
        row_count = table.count_rows() if table.has_row_count else UndefinedRowCount()
        return (row_count, table.dim)[dimension]
    return (torch.Size if table.has_row_count else TableShape)((table.count_rows(), table.dim))


@implements("numel", "nelement", "nbytes")
def _count_elements(call: Call) -> int:
    tensor = call.args[0]
    element_count = tensor.table.count_rows() * tensor.table.dim
    return element_count * tensor.itemsize if call.name == "nbytes" else element_count


@implements("__len__")
def _get_length(call: Call) -> int:
    if not (table := call.args[0].table).has_row_count:
        raise make_row_count_error()
    return table.count_rows()


@implements("data", "detach")
def _make_alias(call: Call) -> TableTensor:
    return TableTensor(call.args[0].table, call.args[0].prototype)


@implements("contiguous", "detach_", "share_memory_")
def _return_self(call: Call) -> Any:
    tensor = call.args[0]
    return tensor.requires_grad_(False) if call.name == "detach_" else tensor


@implements("to", "type", "type_as", "cpu", "cuda", "float", "double", "half", "bfloat16", "clone")
def _convert(call: Call) -> Any:
    tensor, result = call.args[0], _run_on_prototypes(call)
    if not (isinstance(tensor, TableTensor) and isinstance(result, torch.Tensor)):
        return result
    if result is tensor.prototype:
        return tensor
    is_bounded = tensor.table.num_embeddings is not None
    if is_bounded and (call.name == "clone" or tensor.is_differentiated):
        return NotImplemented
    if not result.is_floating_point():
        return NotImplemented
    copy = tensor.create_value(tensor.table.take_snapshot(), result)
    return copy.requires_grad_(tensor.is_differentiated)


@implements("_has_compatible_shallow_copy_type")
def _accept_any_data(call: Call) -> bool:
    """Makes `Module.to` assign to `data`, in a module whose weight is tied to an embedding's."""
    return True


@implements("data_ptr", "untyped_storage", "storage", "_typed_storage", "__dlpack__", "set_")
def _reject_storage_access(call: Call) -> Any:
    raise RuntimeError(
        f"{call.name} is not supported: an Embedding's weight has no storage in this process. "
        "Compare weights with `is`, and copy rows with state_dict() or weight[ids]"
    )
