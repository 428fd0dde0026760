"""Collection of the model values that the strategy's debug options name."""

from typing import Any

import torch

from psstrategy.dumps import GRADIENT_SUFFIX, DumpValue, DumpWriter
from psstrategy.torch.arrays import to_float32_array
from psstrategy.torch.embedding import TableWeight
from psstrategy.torch.model_replica import ModelReplica
from psstrategy.torch.model_tensors import iter_named_modules


class ModelDumper:
    """A module's name selects its output, and "output" selects the whole model's."""

    def __init__(
        self, writer: DumpWriter, model: torch.nn.Module, prefix: str, replica: ModelReplica
    ) -> None:
        self._writer, self._replica = writer, replica
        self._outputs: dict[str, list[DumpValue]] = {}
        self._tensors: dict[str, torch.Tensor] = {}
        modules = {"output": model}
        for path, module in iter_named_modules(model, prefix):
            modules[path or "output"] = module
            self._tensors.update(module.named_parameters(path, recurse=False))
            self._tensors.update(module.named_buffers(path, recurse=False))
        self._valid_names = [
            name + suffix for name in (*modules, *self._tensors) for suffix in ("", GRADIENT_SUFFIX)
        ]
        for name in {name.removesuffix(GRADIENT_SUFFIX) for name in writer.names} & modules.keys():
            self._register_output_hook(name, modules[name])

    def write_step(self, step: int, loss: Any) -> None:
        """Call before the push, so that the weights are those that produced the gradients."""
        if loss is not None:
            self._outputs["loss"] = [DumpValue(to_float32_array(torch.as_tensor(loss)))]
        self._writer.write_step(step, [*self._valid_names, "loss"], self._get_values)
        self._outputs = {}

    def _register_output_hook(self, name: str, module: torch.nn.Module) -> None:
        def record_tensor(dump_name: str, tensor: torch.Tensor) -> None:
            if dump_name in self._writer.names:
                values = to_float32_array(tensor).copy()  # The next layer may operate in place.
                self._outputs.setdefault(dump_name, []).append(DumpValue(values))

        def record_output(called_module: torch.nn.Module, inputs: Any, output: Any) -> None:
            if called_module is not module or not torch.is_grad_enabled():
                return
            tensor = output[0] if isinstance(output, tuple | list) else output
            if not isinstance(tensor, torch.Tensor):
                raise TypeError(f"cannot dump {name!r}: its output is a {type(output).__name__}")
            record_tensor(name, tensor)
            if tensor.requires_grad:
                tensor.register_hook(lambda grad: record_tensor(name + GRADIENT_SUFFIX, grad))

        module.register_forward_hook(record_output)

    def _get_values(self, name: str) -> list[DumpValue]:
        tensor = self._tensors.get(name.removesuffix(GRADIENT_SUFFIX))
        if tensor is None:
            return self._outputs.get(name, [])
        is_gradient = name.endswith(GRADIENT_SUFFIX)
        if not isinstance(tensor, TableWeight):
            selected = tensor.grad if is_gradient else tensor
            return [] if selected is None else [DumpValue(to_float32_array(selected))]
        if not tensor.has_gradient:
            return []
        ids, gradient = tensor.sum_gradient_rows()
        rows = gradient if is_gradient else self._replica.get_sparse_table(tensor).pull(ids)
        return [DumpValue(rows, ids)]
