"""Keyed address hashes. An address may affect a count, an eviction or a tie-break only through these hashes.

With a secret seed they are pseudorandom, so an incident's statistics have the same distribution for any addresses.
With PUBLIC_SEED they are fixed functions that anyone can compute, and the incidents must not leave the machine.
"""

import hashlib

import numpy as np

from common.detection.observations import PROBE
from common.jit.decorators import jit_kernel
from common.jit.hashing import compute_siphash
from common.packets.records import RecordArray

PUBLIC_SEED = 0

# SipHash keys for addresses and for subnets, and the initial state of `mix_hash` for ports. All are 0 for PUBLIC_SEED.
HASH_KEYS = np.dtype([("address", "u8", 2), ("subnet", "u8", 2), ("port", "u8")])


def derive_hash_keys(seed: int) -> RecordArray:
    """Return one HASH_KEYS record. The derivation is one-way, so a key that is recovered reveals no other."""
    if seed == PUBLIC_SEED:
        return np.zeros(1, HASH_KEYS)
    digest = hashlib.shake_256(b"fedids hash keys " + seed.to_bytes(8)).digest(HASH_KEYS.itemsize)
    return np.frombuffer(bytearray(digest), HASH_KEYS)


@jit_kernel
def hash_addresses(observations: RecordArray, hash_keys: RecordArray) -> None:
    """Set each observation's `src_hash` and `dst_hash`, and each probe's `subnet_hash`, under `hash_keys`."""
    key0, key1 = hash_keys[0].address[0], hash_keys[0].address[1]
    subnet_key0, subnet_key1 = hash_keys[0].subnet[0], hash_keys[0].subnet[1]
    for index in range(len(observations)):
        # In a scan or a flood, consecutive observations share an address, whose hash is reused.
        current, previous = observations[index], observations[max(index - 1, 0)]
        if index and current.src_lo == previous.src_lo and current.src_hi == previous.src_hi:
            current.src_hash = previous.src_hash
        else:
            current.src_hash = compute_siphash(key0, key1, current.src_hi, current.src_lo)
        if index and current.dst_lo == previous.dst_lo and current.dst_hi == previous.dst_hi:
            current.dst_hash = previous.dst_hash
            if previous.state_flags & PROBE:
                current.subnet_hash = previous.subnet_hash
                continue
        else:
            current.dst_hash = compute_siphash(key0, key1, current.dst_hi, current.dst_lo)
        if current.state_flags & PROBE:
            prefix = np.uint64(0) if current.dst_hi else current.dst_lo >> np.uint64(8)  # an IPv6 /64 or IPv4 /24
            current.subnet_hash = compute_siphash(subnet_key0, subnet_key1, current.dst_hi, prefix)
