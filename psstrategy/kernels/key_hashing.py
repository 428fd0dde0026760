"""The loops of `hash_ids`. Users' checkpoints depend on the results, so they must never change."""

import numpy as np

from psstrategy.kernels.signatures import Int64Array, MutableInt64Array, UInt8Array, inline, kernel

# All arithmetic is uint64: it wraps, shifts logically, and needs no check for a negative index.
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_WORD_BYTES = np.uint64(8)
_ONE = np.uint64(1)


@inline
def _mix_word(word: np.uint64) -> np.uint64:
    """MurmurHash3's 64-bit finaliser, which is a bijection."""
    shift = np.uint64(33)
    word = (word ^ word >> shift) * np.uint64(0xFF51AFD7ED558CCD)
    word = (word ^ word >> shift) * np.uint64(0xC4CEB9FE1A85EC53)
    return word ^ word >> shift


@inline
def _load_word(data: np.ndarray, offset: np.uint64, byte_count: np.uint64) -> np.uint64:
    """Read little-endian at any alignment. With a constant 8 bytes, LLVM emits a single load."""
    word = np.uint64(0)
    for index in range(byte_count):
        word |= np.uint64(data[offset + np.uint64(index)]) << np.uint64(8 * index)
    return word


@kernel
def mix_key_words(words: MutableInt64Array) -> None:
    for index in range(len(words)):
        words[index] = _mix_word(np.uint64(words[index]))


@kernel
def hash_byte_strings(data: UInt8Array, offsets: Int64Array, hashes: MutableInt64Array) -> None:
    """Set `hashes[i]` to the hash of `data[offsets[i] : offsets[i + 1]]`.

    A string of n bytes is zero-padded to n // 8 + 1 words. Each word is mixed with its position,
    and their sum with n.
    """
    for index in range(len(hashes)):
        offset, end = np.uint64(offsets[index]), np.uint64(offsets[index + 1])
        total, position_key = (end - offset) * _GOLDEN_RATIO, _GOLDEN_RATIO
        while offset + _WORD_BYTES <= end:
            total += _mix_word(_mix_word(_load_word(data, offset, _WORD_BYTES)) + position_key)
            offset += _WORD_BYTES
            position_key += _GOLDEN_RATIO
        if offset + _WORD_BYTES <= np.uint64(len(data)):  # Masking avoids a branch per byte.
            mask = (_ONE << _WORD_BYTES * (end - offset)) - _ONE
            last_word = _load_word(data, offset, _WORD_BYTES) & mask
        else:
            last_word = _load_word(data, offset, end - offset)
        hashes[index] = _mix_word(total + _mix_word(_mix_word(last_word) + position_key))
