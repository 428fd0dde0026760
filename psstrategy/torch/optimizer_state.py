"""Everything that a torch optimizer's step changes, other than the parameters.

`state_dict` alone would not do. It omits a subclass's attributes, `load_state_dict` casts every
tensor to its parameter's dtype, and both include hyperparameters that the script owns.
"""

import contextlib
from collections import deque
from collections.abc import Container, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from psstrategy.torch.state_codec import StateEncoder, decode_state

_MUTABLE_TYPES = (torch.Tensor, torch.Generator, np.ndarray, list, dict, set, deque)
_BASE_KEYS = frozenset(
    {"defaults", "state", "param_groups", "params", "param_names", "_opt_called"}
)
_ABSENT = object()


class OptimizerStateAccessor:
    """Covers `optimizer.state`, and those attributes and group entries that a step can change.

    A namespace is the attribute dict or a parameter group of the optimizer or of one that it wraps.
    """

    def __init__(
        self, optimizer: torch.optim.Optimizer, name_per_parameter: Mapping[torch.Tensor, str]
    ) -> None:
        self._optimizer, self._name_per_parameter = optimizer, name_per_parameter
        self._optimizer_per_label = {"": optimizer} | {
            f"{key}.": value
            for key, value in vars(optimizer).items()
            if isinstance(value, torch.optim.Optimizer)
        }
        self._has_own_state_dict = (
            type(optimizer).state_dict is not torch.optim.Optimizer.state_dict
        )
        self._initial_values: dict[tuple[str, str], Any] = {}
        """By namespace and key, for the entries that a step has reassigned."""
        self._unsupported_keys: set[tuple[str, str]] = set()

    @contextlib.contextmanager
    def watch_step(self) -> Iterator[None]:
        """Detect the entries that are reassigned within the block."""
        copies = [(label, space, dict(space)) for label, space in self._iter_namespaces()]
        try:
            yield
        finally:
            for label, namespace, previous in copies:
                for key, value in namespace.items():
                    if (old_value := previous.get(key, _ABSENT)) is not value:
                        self._initial_values.setdefault((label, key), old_value)

    def encode_state(self) -> list[np.ndarray]:
        """Return the parts of a flat array. They are valid until the next step."""
        optimizer, encoder = self._optimizer, StateEncoder(self._name_per_parameter)
        try:
            states = encoder.encode_value(
                {label: item.state for label, item in self._optimizer_per_label.items()}
            )
            own_state = encoder.encode_value(
                optimizer.state_dict() if self._has_own_state_dict else None
            )
        except TypeError as error:
            raise TypeError(
                f"the state of {type(optimizer).__name__} cannot be saved: {error}"
            ) from None
        entries = []
        for label, key, value in self._iter_entries():
            try:
                entries.append(["tuple", label, key, encoder.encode_value(value)])
            except TypeError:  # Such as a list of callbacks, which the script constructs again.
                self._unsupported_keys.add((label, key))
        parameters = encoder.encode_value(self._list_parameters())
        return encoder.list_parts(["tuple", parameters, states, ["list", *entries], own_state])

    def load_state(
        self, values: np.ndarray, excluded_parameters: Container[torch.Tensor] = ()
    ) -> None:
        """Load what fits the optimizer's parameters, by name and shape."""
        parameters = self._list_parameters()
        device = parameters[0].device if parameters else torch.device("cpu")
        parameter_per_name = {
            self._name_per_parameter[tensor]: tensor
            for tensor in parameters
            if tensor not in excluded_parameters
        }
        if (decoded := decode_state(values, parameter_per_name, device)) is None:
            return
        saved_parameters, states, entries, own_state = decoded
        has_same_parameters = list(map(id, saved_parameters)) == list(map(id, parameters))
        if not has_same_parameters and isinstance(self._optimizer, torch.optim.LBFGS):
            return  # Its first parameter has the state of all.
        if has_same_parameters and own_state is not None:
            self._load_own_state(own_state)
        for label, item in self._optimizer_per_label.items():
            # A parameter without saved state keeps any that the optimizer's constructor gave it.
            for key in [key for key in item.state if has_same_parameters or key in states[label]]:
                del item.state[key]
            item.state.update(states[label])
        self._load_entries(entries, has_same_parameters)

    def _load_own_state(self, own_state: dict[str, Any]) -> None:
        """Keeps the parameter groups, which `load_state_dict` replaces."""
        groups = [(item, item.param_groups) for item in self._optimizer_per_label.values()]
        self._optimizer.load_state_dict(own_state)
        for item, param_groups in groups:
            item.param_groups = param_groups

    def _load_entries(self, entries: list[tuple[str, str, Any]], has_same_parameters: bool) -> None:
        namespaces = dict(self._iter_namespaces())
        value_per_key = dict(self._initial_values)
        for label, key, value in entries:
            # The elements of a container may correspond to the parameters.
            if label in namespaces and (
                has_same_parameters or not isinstance(value, _MUTABLE_TYPES)
            ):
                self._initial_values.setdefault((label, key), namespaces[label].get(key, _ABSENT))
                value_per_key[label, key] = value
        for (label, key), value in value_per_key.items():
            if key in _BASE_KEYS or (label, key) in self._unsupported_keys:
                continue
            namespace = namespaces[label]
            if value is _ABSENT:
                namespace.pop(key, None)
            elif isinstance(value, dict) and isinstance(current := namespace.get(key), dict):
                items = list(value.items())
                current.clear()  # In place, since it may be a defaultdict.
                current.update(items)
            else:
                namespace[key] = value

    def _list_parameters(self) -> list[torch.Tensor]:
        return [tensor for group in self._optimizer.param_groups[:] for tensor in group["params"]]

    def _iter_namespaces(self) -> Iterator[tuple[str, dict[str, Any]]]:
        for label, item in self._optimizer_per_label.items():
            yield f"{label}attributes", vars(item)
            for index, group in enumerate(item.param_groups[:]):
                yield f"{label}group {index}", group

    def _iter_entries(self) -> Iterator[tuple[str, str, Any]]:
        """Yield the reassigned entries, and the mutable ones that are not hyperparameters."""
        optimizer = self._optimizer
        alias_ids = {id(group["params"]) for group in optimizer.param_groups[:]}
        for label, namespace in self._iter_namespaces():
            for key, value in namespace.items():
                is_changeable = (label, key) in self._initial_values or (
                    isinstance(value, _MUTABLE_TYPES)
                    and key not in (*optimizer.defaults, "initial_lr")
                    and not key.startswith("_optimizer_")  # PyTorch's hooks.
                    and id(value) not in alias_ids
                )
                if (
                    is_changeable
                    and key not in _BASE_KEYS
                    and (label, key) not in self._unsupported_keys
                ):
                    yield label, key, value
