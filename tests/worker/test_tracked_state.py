import collections
import random

import numpy as np
import pytest

from psstrategy.worker.tracked_state import MAX_STATE_BYTES, StateTracker
from tests.cluster import Counter


def save_and_load(value):
    source_tracker, target_tracker, restored = StateTracker(), StateTracker(), Counter()
    source_tracker.add_object("state", Counter(value))
    target_tracker.load_state(source_tracker.serialize_state())
    target_tracker.add_object("state", restored)
    return restored.value


@pytest.mark.parametrize(
    "value",
    [
        {"~": (1, [2.5, None]), 3: {float("inf"), b"\x00"}},
        collections.Counter({30: 1, 80: 2}),
        collections.OrderedDict(b=1, a=2),
        random.Random(0).getstate(),
        np.random.default_rng(0).bit_generator.state,
        np.float32(0.1),
        np.arange(6, dtype=np.int16).reshape(2, 3).T,
    ],
)
def test_state_is_restored_with_its_types(value):
    restored = save_and_load(value)
    assert type(restored) is type(value)
    np.testing.assert_equal(restored, value)


def test_tensors_are_restored():
    torch = pytest.importorskip("torch")
    for tensor in (torch.tensor(3), torch.rand(2, 3).bfloat16().T, torch.get_rng_state()):
        restored = save_and_load(tensor)
        assert restored.dtype == tensor.dtype and torch.equal(restored, tensor)


def test_error_for_unserializable_state_names_the_object():
    with pytest.raises(TypeError, match=r"'state' cannot be saved: it holds a function"):
        save_and_load(lambda: None)
    with pytest.raises(ValueError, match="over the limit"):
        save_and_load(bytes(MAX_STATE_BYTES))
    with pytest.raises(TypeError, match="state_dict"):
        StateTracker().add_object("state", object())


def test_state_that_only_compares_equal_is_serialized_again():
    tracker, counter = StateTracker(), Counter()
    tracker.add_object("counter", counter)
    values = [1, 1.0, True, [1], (1,), np.zeros(1, "i4"), np.zeros(1, "f4"), 0.0, -0.0, 1]
    texts = []
    for counter.value in values:
        texts.append(tracker.serialize_state())
        assert tracker.serialize_state() == texts[-1]
    assert len(set(texts)) == len(values) - 1
