"""The order of samples in each epoch."""

import hashlib

import numpy as np

from psstrategy.consistency.leases import LoopSpec
from psstrategy.consistency.range_set import SampleRange

_FEISTEL_ROUND_COUNT = 6
# Up to this sample count, an epoch's permutation comes from a sort, which mixes few samples better.
_MAX_SORTED_SAMPLE_COUNT = 1 << 16


class SampleOrder:
    """A shuffle that depends only on the seed and the epoch, and never on a library's version.

    A checkpoint stores positions in this order, so it must not change between releases. Large
    orders come from a Feistel network, whose memory does not grow with the sample count.
    """

    def __init__(self, loop_spec: LoopSpec, first_epoch: int = 0) -> None:
        self._first_epoch = first_epoch
        self._sample_count, _, self._is_shuffled, self._seed = loop_spec
        self._cached_epoch = -1
        self._cached_permutation = np.empty(0, np.int64)

    def compute_batches(self, sample_ranges: list[SampleRange]) -> list[np.ndarray]:
        """Return the sample indices of each range. No range may cross the end of an epoch."""
        batches = [np.empty(0, np.int64)] * len(sample_ranges)
        batch_indices_per_epoch: dict[int, list[int]] = {}
        for index, (start, stop) in enumerate(sample_ranges):
            if start < stop:
                batch_indices_per_epoch.setdefault(start // self._sample_count, []).append(index)
        for epoch, batch_indices in batch_indices_per_epoch.items():
            positions = np.concatenate(
                [np.arange(*sample_ranges[index]) for index in batch_indices]
            )
            samples, offset = self._map_positions(epoch, positions - epoch * self._sample_count), 0
            for index in batch_indices:
                start, stop = sample_ranges[index]
                batches[index] = samples[offset : offset + stop - start]
                offset += stop - start
        return batches

    def _map_positions(self, epoch: int, positions: np.ndarray) -> np.ndarray:
        """Return the sample index at each position of `epoch`."""
        sample_count = self._sample_count
        if not self._is_shuffled:
            return positions
        key_hash = hashlib.shake_128(f"{self._seed} {self._first_epoch + epoch}".encode())
        keys = np.frombuffer(key_hash.digest(8 * _FEISTEL_ROUND_COUNT), "<u8")
        if sample_count <= _MAX_SORTED_SAMPLE_COUNT:
            if self._cached_epoch != epoch:
                indices = np.arange(sample_count, dtype=np.uint64)
                sort_keys = _mix_bits(_mix_bits(indices + keys[0]) + keys[1])
                self._cached_permutation, self._cached_epoch = np.argsort(sort_keys), epoch
            return self._cached_permutation[positions]
        bit_count = (sample_count - 1).bit_length()
        indices = _permute_values(positions.view(np.uint64), bit_count, keys)
        out_of_range = np.flatnonzero(indices >= sample_count)
        while len(out_of_range):  # Cycle walking: each cycle returns to the range.
            next_indices = _permute_values(indices[out_of_range], bit_count, keys)
            indices[out_of_range] = next_indices
            out_of_range = out_of_range[next_indices >= sample_count]
        return indices.view(np.int64)


def _mix_bits(values: np.ndarray) -> np.ndarray:
    values = values * np.uint64(0x9E3779B97F4A7C15)
    values ^= values >> np.uint64(32)
    values *= np.uint64(0xD6E8FEB86659FD93)
    return values


def _permute_values(values: np.ndarray, bit_count: int, keys: np.ndarray) -> np.ndarray:
    """A keyed bijection of the integers below 2**bit_count."""
    high_bit_count, low_bit_count = bit_count // 2, bit_count - bit_count // 2
    high, low = values >> np.uint64(low_bit_count), values & np.uint64(2**low_bit_count - 1)
    for high_key, low_key in keys.reshape(-1, 2):
        high ^= _mix_bits(low + high_key) >> np.uint64(64 - high_bit_count)
        low ^= _mix_bits(high + low_key) >> np.uint64(64 - low_bit_count)
    return high << np.uint64(low_bit_count) | low
