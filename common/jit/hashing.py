"""Hashes for the packet path: a fast mixer for tables, and a pseudorandom function for results that are disclosed."""

import numpy as np

from common.jit.decorators import jit_inline

_MULTIPLIER = 0x9E3779B97F4A7C15  # 2⁶⁴ divided by the golden ratio
_SIP_LENGTH_WORD = 16 << 56  # the final block of a 16-byte message

_SipState = tuple[np.uint64, np.uint64, np.uint64, np.uint64]


@jit_inline
def mix_hash(state: np.uint64, value: int | np.uint64) -> np.uint64:
    """Mix `value` into the hash `state`. Use a secret initial state where an attacker could craft collisions.

    It is invertible, and its collision rate depends on the XOR of two values under any seed, so it is not a PRF:
    use `compute_siphash` if `value` must stay secret.
    """
    product = (np.uint64(state) ^ np.uint64(value)) * np.uint64(_MULTIPLIER)
    product = (product ^ (product >> np.uint64(32))) * np.uint64(_MULTIPLIER)
    return product ^ (product >> np.uint64(29))


@jit_inline
def _rotate_left(word: np.uint64, bit_count: int) -> np.uint64:
    return word << np.uint64(bit_count) | word >> np.uint64(64 - bit_count)


@jit_inline
def _run_sip_round(state: _SipState) -> _SipState:
    v0, v1, v2, v3 = state
    v0, v2 = v0 + v1, v2 + v3
    v1, v3 = _rotate_left(v1, 13) ^ v0, _rotate_left(v3, 16) ^ v2
    v0, v2 = _rotate_left(v0, 32) + v3, v2 + v1
    return v0, _rotate_left(v1, 17) ^ v2, _rotate_left(v2, 32), _rotate_left(v3, 21) ^ v0


@jit_inline
def _compress_word(state: _SipState, word: np.uint64) -> _SipState:
    v0, v1, v2, v3 = _run_sip_round((state[0], state[1], state[2], state[3] ^ word))
    return v0 ^ word, v1, v2, v3


@jit_inline
def compute_siphash(key0: np.uint64, key1: np.uint64, word0: np.uint64, word1: np.uint64) -> np.uint64:
    """SipHash-1-3 (Aumasson and Bernstein 2012) of a 16-byte message. Key and message are little-endian words."""
    state = (
        key0 ^ np.uint64(0x736F6D6570736575),
        key1 ^ np.uint64(0x646F72616E646F6D),
        key0 ^ np.uint64(0x6C7967656E657261),
        key1 ^ np.uint64(0x7465646279746573),
    )
    v0, v1, v2, v3 = _compress_word(_compress_word(_compress_word(state, word0), word1), np.uint64(_SIP_LENGTH_WORD))
    v0, v1, v2, v3 = _run_sip_round(_run_sip_round(_run_sip_round((v0, v1, v2 ^ np.uint64(0xFF), v3))))
    return v0 ^ v1 ^ v2 ^ v3
