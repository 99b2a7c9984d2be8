"""The three keys by which flows are aggregated: the source, the target, and the source with a target's service."""

from typing import NamedTuple

import numpy as np

from common.jit.decorators import jit_inline
from common.jit.hashing import mix_hash
from common.jit.intrinsics import to_int64
from common.packets.records import Record

KEY_TYPES = ("source", "target", "service")
BY_SRC, BY_DST, BY_SRC_SERVICE = range(len(KEY_TYPES))


class FlowKeyHashes(NamedTuple):
    """Hashes of the parts of an observation's flow key."""

    client: np.uint64
    server: np.uint64
    subnet: np.uint64  # the server's IPv4 /24 or IPv6 /64
    port: np.uint64  # the server's port and the protocol
    client_port: np.uint64
    flow: np.uint64


@jit_inline
def compute_key_hashes(observation: Record, port_key: np.uint64, is_keyed: bool) -> FlowKeyHashes:
    """`is_keyed` says that `hash_addresses` has set the address hashes of `observation`."""
    if is_keyed:
        client, server, subnet = observation.src_hash, observation.dst_hash, observation.subnet_hash
    else:
        client = mix_hash(mix_hash(np.uint64(0), observation.src_hi), observation.src_lo)
        prefix = mix_hash(np.uint64(0), observation.dst_hi)
        server = mix_hash(prefix, observation.dst_lo)
        subnet = prefix if observation.dst_hi else mix_hash(prefix, observation.dst_lo >> np.uint64(8))
    port = mix_hash(port_key, to_int64(observation.dst_port) << 8 | observation.protocol)
    client_port = mix_hash(port_key, observation.src_port)
    flow = mix_hash(mix_hash(client, server + port), client_port)
    return FlowKeyHashes(client, server, subnet, port, client_port, flow)


@jit_inline
def compute_aggregate_key(hashes: FlowKeyHashes, key_type: int) -> np.uint64:
    if key_type == BY_SRC_SERVICE:
        return mix_hash(hashes.client, hashes.server + hashes.port)
    return hashes.client if key_type == BY_SRC else hashes.server
