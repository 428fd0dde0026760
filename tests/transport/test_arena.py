import gc
import os
import sys

import numpy as np
import psutil
import pytest

import psstrategy as ps
from psstrategy.transport.arena import INLINE, Arena, MappedArena
from psstrategy.transport.generated import psstrategy_pb2 as pb

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="shared memory needs Linux")


def test_memory_is_reused_only_after_last_view_is_freed():
    arena = Arena(shareable=True)
    block = arena.allocate_array(10_000)
    location, view = arena.get_location(block), block[5:].reshape(5, -1)
    del block
    assert arena.get_location(view) == location + 20
    assert arena.get_location(other := arena.allocate_array(10_000)) != location
    del view
    assert arena.get_location(arena.allocate_array(10_000)) == location != arena.get_location(other)
    assert arena.get_location(np.empty(10_000)) == INLINE


def test_server_sees_the_same_memory_in_every_segment():
    arena, mapped = Arena(shareable=True), MappedArena()
    blocks = [arena.allocate_array(12_000_000) for _ in range(3)]
    mapped.map_segments(arena.segments)
    for index, block in enumerate(blocks):
        mapped.get_array(arena.get_location(block), len(block), np.float32)[-1] = index
    assert [block[-1] for block in blocks] == [0, 1, 2]
    assert len(arena.segments) > 1


def test_server_mapping_holds_no_descriptor_and_is_freed_with_its_last_view():
    def count_shared_mappings():
        return sum("memfd:psstrategy" in region.path for region in process.memory_maps(False))

    process, arena, mapped = psutil.Process(), Arena(shareable=True), MappedArena()
    gc.collect()
    descriptor_count, mapping_count = process.num_fds(), count_shared_mappings()
    mapped.map_segments(arena.segments)
    view = mapped.get_array(0, 1, np.float32)
    del mapped
    assert (process.num_fds(), count_shared_mappings()) == (descriptor_count, mapping_count + 1)
    del view
    assert count_shared_mappings() == mapping_count


def test_segment_with_wrong_nonce_or_file_type_is_rejected(tmp_path):
    arena = Arena(shareable=True)
    segment = arena.segments[0]
    with (tmp_path / "file").open("w+b") as file:
        file.write(segment.nonce)
        file.flush()
        for descriptor, nonce in (
            (segment.file_descriptor, b"x" * 16),
            (file.fileno(), segment.nonce),
        ):
            with pytest.raises(ValueError, match="not on this host"):
                MappedArena().map_segments(
                    [
                        pb.SharedMemorySegment(
                            pid=os.getpid(), file_descriptor=descriptor, nonce=nonce
                        )
                    ]
                )


@pytest.mark.parametrize(
    ("location", "length"), [(1 << 40, 1), (-2, 1), (4096, 1 << 30), (4097, 1)]
)
def test_invalid_location_is_rejected(location, length):
    arena, mapped = Arena(shareable=True), MappedArena()
    mapped.map_segments(arena.segments)
    with pytest.raises(ValueError):
        mapped.get_array(location, length, np.float32)


def test_job_trains_where_memory_files_are_forbidden(monkeypatch):
    def raise_permission_error():
        raise PermissionError

    monkeypatch.setattr("psstrategy.transport.arena.create_memory_file", raise_permission_error)
    with ps.connect() as job:
        job.push({(w := job.dense("w", np.zeros(9999), ps.optim.SGD(lr=1))): np.ones(9999)})
        assert set(w.pull()) == {-1}
