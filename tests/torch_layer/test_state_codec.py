"""Optimizer state round-trips through a finite float32 array."""

from collections import deque

import numpy as np
import pytest
import torch

from psstrategy.torch.state_codec import StateEncoder, decode_state


def encode_state(value, name_per_parameter):
    encoder = StateEncoder(name_per_parameter)
    return np.concatenate(encoder.list_parts(encoder.encode_value(value)), axis=None)


def test_values_keep_their_types_and_bits():
    tensors = [
        torch.tensor(1.5),
        torch.tensor([torch.nan, -torch.inf]),
        torch.arange(6.0).view(2, 3).T,
        torch.tensor([True, False, True]),
        torch.tensor([0.1], dtype=torch.bfloat16),
        torch.tensor(2**63 - 1),
        torch.eye(2).to_sparse(1),
        torch.empty(0, 2),
        np.array([0.1]),
    ]
    data = {1: ("dict", None, 2**80), "queue": deque([{0.1}], 3), "shape": torch.Size([2])}
    generator = torch.Generator().manual_seed(1)
    values = encode_state([tensors, data, generator], {})
    assert values.dtype == np.float32 and np.isfinite(values).all()
    decoded_tensors, decoded_data, decoded_generator = decode_state(values, {}, torch.device("cpu"))
    torch.testing.assert_close(decoded_tensors, tensors, rtol=0, atol=0, equal_nan=True)
    assert repr(decoded_data) == repr(data)
    assert decoded_generator.get_state().equal(generator.get_state())


def test_entries_of_missing_and_reshaped_parameters_are_dropped():
    old_parameters, new_parameters = {torch.ones(1): name for name in "abc"}, {"a": torch.ones(1)}
    new_parameters["b"] = torch.ones(2)
    values = encode_state(old_parameters, old_parameters)
    assert decode_state(values, new_parameters, torch.device("cpu")) == {new_parameters["a"]: "a"}


def test_other_objects_are_rejected():
    with pytest.raises(TypeError, match="holds a range"):
        encode_state({"steps": range(2)}, {})
