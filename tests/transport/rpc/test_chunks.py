import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from psstrategy.transport.generated import psstrategy_pb2 as pb
from psstrategy.transport.rpc import chunks

CHUNK_FLOATS = chunks.CHUNK_BYTES // 4
HEADER = pb.PushPullRequest(commit_sequence_number=7).SerializeToString()


def receive_message(frames, sizes):
    frames, arrays = iter(frames), [np.empty(size, np.float32) for size in sizes]
    header, chunk = chunks.decode_first_frame(next(frames), pb.PushPullRequest)
    assembler = chunks.ChunkAssembler(arrays, chunk)
    while not assembler.is_complete:
        assembler.add_frame(next(frames))
    assert next(frames, None) is None
    return header, arrays


@given(
    st.lists(
        st.sampled_from(
            [0, 1, 100, CHUNK_FLOATS - 1, CHUNK_FLOATS, CHUNK_FLOATS + 1, 2 * CHUNK_FLOATS]
        ),
        max_size=4,
    )
)
def test_arrays_round_trip_in_valid_protobuf_frames(sizes):
    arrays = [np.arange(size, dtype=np.float32) + i for i, size in enumerate(sizes)]
    frames = list(chunks.encode_frames(HEADER, arrays))
    header, received = receive_message(frames, sizes)
    assert header.commit_sequence_number == 7
    assert all(np.array_equal(a, b) for a, b in zip(arrays, received, strict=True))
    payloads = [pb.PushPullRequest.FromString(frame).chunk for frame in frames]
    assert b"".join(payloads) == b"".join(array.tobytes() for array in arrays)


def test_frame_from_standard_protobuf_encoder_is_decoded():
    frame = pb.PushPullRequest(
        commit_sequence_number=7, chunk=np.float32([1, 2]).tobytes()
    ).SerializeToString()
    assert receive_message([frame], [2])[1][0].tolist() == [1, 2]


@pytest.mark.parametrize(("announced", "cause"), [(3, "more bytes"), (5, "fewer bytes")])
def test_wrong_announced_size_is_rejected(announced, cause):
    with pytest.raises(ValueError, match=cause):
        receive_message(
            [*chunks.encode_frames(HEADER, [np.zeros(4, np.float32)]), HEADER], [announced]
        )


@settings(max_examples=1500)
@given(st.sampled_from([b"", b"\x0a", b"\x0a\xff\xff"]), st.binary(max_size=24))
def test_arbitrary_bytes_are_decoded_as_protobuf_does_or_rejected(start, rest):
    try:
        header, chunk = chunks.decode_first_frame(start + rest, pb.PushPullRequest)
    except ValueError as error:
        assert "malformed" in str(error)
    else:
        reference = pb.PushPullRequest.FromString(start + rest)
        assert (
            header.chunk if header.chunk else bytes(chunk)
        ) == reference.chunk or not reference.chunk
        assert header.commit_sequence_number == reference.commit_sequence_number
