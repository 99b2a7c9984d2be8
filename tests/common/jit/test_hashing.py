import _imp
import random

import numpy as np

from common.jit.decorators import jit_kernel
from common.jit.hashing import compute_siphash


@jit_kernel
def hash_words(words):
    return compute_siphash(words[0], words[1], words[2], words[3])


def test_siphash_matches_cpython():
    """`_imp.source_hash` is SipHash-1-3 with the second key word 0."""
    rng = random.Random(0)
    for _ in range(100):
        key, message = rng.getrandbits(31), rng.randbytes(16)
        words = np.array([key, 0, *np.frombuffer(message, "<u8")], np.uint64)
        assert hash_words(words) == int.from_bytes(_imp.source_hash(key, message), "little")


def test_siphash_depends_on_the_second_key_word():
    assert len({hash_words(np.array([0, 1 << bit, 0, 0], np.uint64)) for bit in range(64)}) == 64
