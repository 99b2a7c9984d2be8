"""Generates attack and benign traffic as `PACKET_RECORD` values for detection tests. No packet is transmitted."""

import ipaddress
import random

import numpy as np

from common.packets.addresses import split_address
from common.packets.records import ACK, FIN, PACKET_RECORD, PSH, RST, SECOND_US, SYN, TCP, UDP

START_SECONDS = 1_700_000_000


def make_packet(time, src, dst, flags=0, payload=0, protocol=TCP):
    """Return one packet. `src` and `dst` are (address, port), and `time` is in seconds after `START_SECONDS`."""
    source, target = ipaddress.ip_address(src[0]), ipaddress.ip_address(dst[0])
    header = {TCP: 24 if flags & SYN else 20, UDP: 8}[protocol]
    endpoints = (*split_address(source), *split_address(target), src[1], dst[1], protocol, source.version)
    return (*endpoints, 1024, round((START_SECONDS + time) * SECOND_US), payload, header, flags, -1, -1)


def merge_packets(*scenarios):
    """Return the packets of all `scenarios` as one array, sorted by time."""
    packets = np.array([packet for scenario in scenarios for packet in scenario], PACKET_RECORD)
    return packets[np.argsort(packets["time"], kind="stable")]


def generate_port_scan(scanner, host, ports, start=0.0, interval_seconds=0.002, probes=True, replies=False):
    for index, port in enumerate(random.Random(1).sample(range(1, 10_000), ports)):
        time = start + index * interval_seconds
        if probes:
            yield make_packet(time, (scanner, 50123), (host, port), SYN)
        if replies:
            yield make_packet(time + 0.0004, (host, port), (scanner, 50123), RST | ACK)


def generate_spoofed_flood(victim, count, start=0.0, interval_seconds=0.0005, replies=False):
    rng = random.Random(2)
    for index in range(count):
        source = (str(ipaddress.ip_address(rng.getrandbits(30) + (1 << 24))), rng.randrange(1024, 65536))
        yield make_packet(start + index * interval_seconds, source, (victim, 80), SYN)
        if replies:
            yield make_packet(start + index * interval_seconds + 0.0001, (victim, 80), source, SYN | ACK)


def generate_amplification(victim, count):
    rng = random.Random(3)
    reflectors = [str(ipaddress.ip_address(rng.getrandbits(30) + (1 << 24))) for _ in range(400)]
    for index in range(count):
        source, target = (rng.choice(reflectors), 123), (victim, rng.randrange(1024, 65536))
        yield make_packet(index * 0.0005, source, target, payload=440, protocol=UDP)


def generate_tcp_session(time, client, server, messages, close=True):
    """Yield the packets of one connection. Each of `messages` is (delay_seconds, from_client, payload_bytes)."""
    yield make_packet(time, client, server, SYN)
    yield make_packet(time + 0.001, server, client, SYN | ACK)
    yield make_packet(time := time + 0.002, client, server, ACK)
    for delay_seconds, from_client, payload_bytes in messages:
        endpoints = (client, server) if from_client else (server, client)
        yield make_packet(time := time + delay_seconds, *endpoints, PSH | ACK, payload_bytes)
        yield make_packet(time := time + 0.001, *endpoints[::-1], ACK)
    if close:
        yield make_packet(time + 0.001, client, server, FIN | ACK)
        yield make_packet(time + 0.002, server, client, FIN | ACK)
        yield make_packet(time + 0.003, client, server, ACK)


def generate_ftp_brute_force(attacker, server, count, start=0.0):
    rng = random.Random(4)
    for index in range(count):
        login_attempt = [(0.001, True, 12), (0.001, False, 34), (0.001, True, rng.randrange(11, 18)), (2.9, False, 22)]
        time = start + index // 8 * 9 + rng.random() / 5
        yield from generate_tcp_session(
            time, (attacker, 40000 + index), (server, 21), [(0.003, False, 20), *login_attempt * 3]
        )


def generate_slowloris(attacker, server, count):
    for index in range(count):
        messages = [(0.001, True, 200), *[(10, True, 12)] * 5]
        yield from generate_tcp_session(index * 0.02, (attacker, 40000 + index), (server, 80), messages, close=False)


def generate_modbus_polling(master, device, seconds):
    for index in range(seconds * 2):
        messages = [(0.001, True, 12), (0.004, False, 29)]
        yield from generate_tcp_session(index / 2, (master, 40000 + index), (device, 502), messages)
