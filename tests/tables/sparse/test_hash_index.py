import numpy as np
import pytest

from psstrategy.kernels.table_layout import HASH_MULTIPLIERS, HASH_SHIFTS
from tests.tables.drivers import make_sparse_shard, pull_rows


def invert_hash(id_hash):
    for shift, multiplier in reversed(list(zip(HASH_SHIFTS, (*HASH_MULTIPLIERS, 1), strict=True))):
        id_hash = id_hash * pow(multiplier, -1, 2**64) % 2**64
        id_hash ^= id_hash >> shift ^ id_hash >> 2 * shift
    return id_hash - (id_hash >> 63 << 64)


@pytest.mark.parametrize("tags", [[0], [2**32 - 1], [0, 2**32 - 1, 2**32 - 2**26, 2**26]])
def test_ids_with_colliding_tags_keep_separate_rows(tags):
    rng, table, expected_indices = np.random.default_rng(0), make_sparse_shard(1), set()
    ids = np.array([invert_hash(i << 40 | tags[i % len(tags)]) for i in range(150)])
    for _ in range(60):
        written_indices, removed_indices = rng.choice(150, (2, 20))
        table.write_rows(ids[written_indices], np.float32(written_indices))
        table.remove(ids[removed_indices])
        expected_indices = (expected_indices | set(written_indices)) - set(removed_indices)
        stored_indices = np.flatnonzero(table.contains(ids))
        assert (set(stored_indices), len(table)) == (expected_indices, len(expected_indices))
        np.testing.assert_array_equal(pull_rows(table, ids[stored_indices])[:, 0], stored_indices)
