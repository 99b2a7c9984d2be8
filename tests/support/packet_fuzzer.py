"""A mutation fuzzer for the capture parsers, the packet decoder and the flow meter.

Usage: NUMBA_BOUNDSCHECK=1 python -m tests.support.packet_fuzzer TEMPORARY_FILE ITERATION_COUNT
"""

import gzip
import io
import random
import sys
from collections import Counter
from pathlib import Path

import numpy as np
from scapy.layers.inet import ICMP, IP, TCP, UDP
from scapy.layers.inet6 import IPv6, IPv6ExtHdrFragment, IPv6ExtHdrHopByHop

from common.errors import InvalidDataError
from common.packets.decoder import DECODE_OUTCOMES, PacketDecoder
from common.packets.records import FRAME_RECORD
from common.tables.csv_writer import write_csv
from common.tables.output_schemas import FEDIDS_SCHEMA
from tests.support.capture_builders import (
    MeteredCapture,
    add_timestamps,
    build_interface_block,
    build_packet_block,
    build_pcap,
    build_pcapng,
    build_pcapng_block,
)
from tests.support.link_frames import LINK_ENCAPSULATIONS

IPV4_ADDRESSES, IPV6_ADDRESSES = {"src": "192.0.2.1", "dst": "192.0.2.2"}, {"src": "2001:db8::1", "dst": "2001:db8::2"}
SEED_PACKETS = [
    IP(**IPV4_ADDRESSES) / TCP(options=[("MSS", 1460)]) / b"data",
    IP(**IPV4_ADDRESSES, flags="MF") / UDP(),
    IP(**IPV4_ADDRESSES) / ICMP(),
    IPv6(**IPV6_ADDRESSES) / IPv6ExtHdrHopByHop() / IPv6ExtHdrFragment(m=1) / TCP(),
]
SEED_FRAMES = [
    (link_type, wrap(packet)) for packet in map(bytes, SEED_PACKETS) for link_type, wrap in LINK_ENCAPSULATIONS.values()
]
BOUNDARY_VALUES = [b"\0", b"\xff", b"\x80", b"\x0c", b"\x40", bytes(2), bytes(4), b"\xff" * 4, b"\x81\x00", b"\x88\x47"]


def corrupt_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 4)):
        replacement, offset = rng.choice([rng.choice(BOUNDARY_VALUES), rng.randbytes(1)]), rng.randrange(len(data))
        data[offset : offset + rng.choice([len(replacement), len(replacement), len(replacement), 0, 4])] = replacement
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.3 else data)


def decode_isolated_frame(decoder, link_type, frame, excess_length=0):
    """Decode `frame` in a buffer of exactly its size, so that a read past its end is out of bounds."""
    size = len(frame) + excess_length
    decoder.decode_frames(
        np.frombuffer(frame, np.uint8).copy(), np.array([(0, 0, size, size, link_type)], FRAME_RECORD)
    )


def fuzz_frames(rng, iteration_count):
    decoder = PacketDecoder()
    try:
        decode_isolated_frame(decoder, 1, b"short", excess_length=100)
    except IndexError:
        pass
    else:
        sys.exit("bounds checking is disabled; set NUMBA_BOUNDSCHECK=1")
    for link_type, frame in SEED_FRAMES:
        for size in range(len(frame)):
            decode_isolated_frame(decoder, link_type, frame[:size])
    for _ in range(iteration_count):
        link_type, frame = rng.choice(SEED_FRAMES)
        decode_isolated_frame(
            decoder, link_type if rng.random() < 0.9 else rng.choice(SEED_FRAMES)[0], corrupt_bytes(frame, rng)
        )
    assert all(decoder.counters[outcome] for outcome in DECODE_OUTCOMES), decoder.counters


def fuzz_files(rng, iteration_count, path):
    timed_frames = add_timestamps(
        *[frame for link_type, frame in SEED_FRAMES if link_type == 1][::5], interval_us=20_000_000
    )
    uncommon_blocks = (
        build_interface_block(1, 0x89, 5)
        + build_packet_block(7, timed_frames[0][1], 1)
        + build_pcapng_block(3, b"\x08\0\0\0" + bytes(8))
    )
    seed_files = [
        build_pcap(timed_frames),
        build_pcap(timed_frames, byte_order=">"),
        build_pcapng(timed_frames[:2]) + uncommon_blocks + build_pcapng(timed_frames, byte_order=">"),
    ]
    seed_files += [build_pcapng(timed_frames[:1]) + uncommon_blocks, gzip.compress(seed_files[0], mtime=0)]
    outcome_counts = Counter()
    for _ in range(iteration_count):
        path.write_bytes(corrupt_bytes(rng.choice(seed_files), rng))
        try:
            result = MeteredCapture(
                path, chunk=rng.choice([50, 4096]), capacity=rng.choice([1, 3, 64]), emit_interim=True
            )
        except InvalidDataError:
            outcome_counts["rejected"] += 1
            continue
        outcome_counts["read"] += 1
        packet_count = result.flow_records["new_fwd_pkts"].sum() + result.flow_records["new_bwd_pkts"].sum()
        assert packet_count == result.capture.counters["metered"]
        write_csv([result.flow_records], io.BytesIO(), FEDIDS_SCHEMA)
    assert len(outcome_counts) == 2, outcome_counts


if __name__ == "__main__":
    temporary_path, iteration_count = Path(sys.argv[1]), int(sys.argv[2])
    fuzz_frames(random.Random(1), 50 * iteration_count)
    fuzz_files(random.Random(2), iteration_count, temporary_path)
