import numpy as np
import pytest

from psstrategy import kernels

SOURCE = np.ones(4, np.float32)


@pytest.mark.parametrize(
    "out",
    [
        [0.0] * 4,
        None,
        np.zeros(4),
        np.zeros(4, np.int32),
        np.zeros((2, 2), np.float32),
        np.zeros((), np.float32),
        np.zeros(8, np.float32)[::2],
        np.zeros(4, SOURCE.dtype.newbyteorder()),
        np.frombuffer(bytes(16), np.float32),
    ],
)
def test_array_that_does_not_match_the_signature_is_rejected(out):
    with pytest.raises(TypeError, match="add_scaled: out must be a flat, contiguous, writable fl"):
        kernels.add_scaled(SOURCE, 2.0, out, 0)


def test_numpy_scalars_and_read_only_inputs_are_accepted():
    out = np.zeros(4, np.float32)
    kernels.add_scaled(np.frombuffer(SOURCE.tobytes(), np.float32), np.float32(2), out, np.int8(0))
    assert out.tolist() == [2] * 4


def test_wrong_scalar_type_or_argument_count_is_rejected():
    out = np.zeros(4, np.float32)
    for scale, accumulate in [("2", 0), (2.0, 0.5)]:
        with pytest.raises(TypeError):
            kernels.add_scaled(SOURCE, scale, out, accumulate)
    with pytest.raises(TypeError, match="takes 4 arguments"):
        kernels.add_scaled(SOURCE, 2.0, out)
