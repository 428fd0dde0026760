import numpy as np
import pytest

from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.wire_dtype import downcast, upcast


def run_round_trip(values, dtype):
    bits, restored = np.empty(len(values), np.uint16), np.empty(len(values), np.float32)
    if not downcast(np.float32(values), dtype, bits):
        return None
    upcast(bits, dtype, restored)
    return restored


def test_bfloat16_rounds_as_pytorch_does():
    torch = pytest.importorskip("torch")
    rng = np.random.default_rng(0)
    ties = 1 + np.arange(9) * 2.0**-8
    values = np.float32([*rng.normal(size=999) * 10.0 ** rng.integers(-42, 37, 999), *ties, *-ties])
    expected = torch.from_numpy(values).bfloat16().float().numpy()
    np.testing.assert_array_equal(run_round_trip(values, pb.BFLOAT16), expected)


def test_float16_rounds_as_numpy_does_at_and_between_all_its_values():
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact[:-1] + exact[1:]) / 2
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values = np.float32([*values, *-values, 1e-45])
    expected = values.astype(np.float16).astype(np.float32)
    assert run_round_trip(values, pb.FLOAT16).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("dtype", "largest", "too_large"),
    [(pb.BFLOAT16, 3.38e38, 3.4e38), (pb.FLOAT16, 65504, 65520)],
)
def test_no_value_becomes_infinite(dtype, largest, too_large):
    assert np.isfinite(run_round_trip([largest, -largest], dtype)).all()
    for value in (too_large, -too_large, np.inf, np.nan):
        assert run_round_trip([0] * 40 + [value], dtype) is None
