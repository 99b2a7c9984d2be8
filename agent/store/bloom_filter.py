"""A fixed-size Bloom filter of the fingerprints of evicted flows.

It has no false negatives. Its false positive rate per lookup is about 0.4% after 10 million insertions, and a flow
takes three lookups (see `fingerprints.expand_to_adjacent_buckets`).
"""

import numpy as np
from numpy.typing import NDArray

FILTER_SIZE_BITS = 1 << 27
HASH_COUNT = 4


class BloomFilter:
    def __init__(self, serialized: bytes | None) -> None:
        """Load the output of `to_bytes`, or start empty if `serialized` is None."""
        if serialized:
            self._bitmap = np.frombuffer(serialized, np.uint8).copy()
        else:
            self._bitmap = np.zeros(FILTER_SIZE_BITS // 8, np.uint8)

    def add_fingerprints(self, fingerprints: NDArray[np.int64]) -> None:
        np.bitwise_or.at(self._bitmap, *_compute_probes(fingerprints))

    def contains_fingerprints(self, fingerprints: NDArray[np.int64]) -> NDArray[np.bool_]:
        byte_indices, bit_masks = _compute_probes(fingerprints)
        return np.asarray((self._bitmap[byte_indices] & bit_masks).all(axis=0))

    def to_bytes(self) -> bytes:
        return self._bitmap.tobytes()


def _compute_probes(fingerprints: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.uint8]]:
    """Return each probe's byte index and bit mask, by double hashing with the two halves of a fingerprint."""
    strides = fingerprints >> 32 | 1
    bit_indices = (fingerprints % FILTER_SIZE_BITS + np.arange(HASH_COUNT)[:, None] * strides) % FILTER_SIZE_BITS
    return bit_indices >> 3, (1 << (bit_indices & 7)).astype(np.uint8)
